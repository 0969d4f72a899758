"""Find the notebooks, and read what each declares. No case is known by name anywhere else."""

import difflib
import json
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from repro.errors import InputError
from repro.records import Case, Finding
from repro.report.privacy import shipped_notebooks
from repro.runner.parameters import Parameter, declared


@dataclass(frozen=True)
class Notebook:
    path: Path
    case: Case
    parameters: dict[str, Parameter]

    @property
    def is_shipped(self) -> bool:
        """Whether its case's name is enough for someone else to rerun it."""
        shipped = shipped_notebooks() / self.path.name
        same = shipped.is_file() and shipped.read_bytes() == self.path.read_bytes()
        return same and not _edited_since_commit(shipped)


def _edited_since_commit(path: Path) -> bool:
    if not shutil.which("git"):
        return False
    command = ["git", "diff", "--name-only", "HEAD", "--", path.name]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, check=False)
    return done.returncode == 0 and bool(done.stdout)


def read_notebook(path: Path) -> Notebook:
    try:
        content = json.loads(path.read_bytes())
        case = Case(
            **{"name": path.stem, "title": path.stem, **content["metadata"].get("repro", {})}
        )
        cells = [c for c in content["cells"] if "parameters" in c["metadata"].get("tags", ())]
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a notebook: {error}") from error
    if len(cells) != 1:
        raise InputError(f"{path} needs one cell tagged 'parameters', and has {len(cells)}")
    return Notebook(path.absolute(), case, declared("".join(cells[0]["source"])))


def notebook_paths() -> dict[str, Path]:
    """The shipped notebooks, and those in `./notebooks` that declare a case, which come first."""
    local = [p for p in Path("notebooks").glob("*.ipynb") if b'"repro"' in p.read_bytes()]
    return {path.stem: path for path in sorted(shipped_notebooks().glob("*.ipynb")) + local}


def find_notebook(name: str) -> Notebook:
    """By a case's name or a file's."""
    if name.lower().endswith(".ipynb"):
        return read_notebook(Path(name).expanduser())
    paths = notebook_paths()
    if name not in paths:
        close = difflib.get_close_matches(name, paths, 1)
        hint = f"Did you mean {close[0]}?" if close else f"The cases are {', '.join(paths)}."
        raise InputError(f"no case is called {name!r}. {hint}")
    return read_notebook(paths[name])


def with_notebooks(findings: Iterable[Finding]) -> list[Finding]:
    """Point each finding to the notebook that lists its cause earliest."""
    cases = [read_notebook(path).case for path in shipped_notebooks().glob("*.ipynb")]

    def best(cause: str) -> str:
        ranked = [(case.causes.index(cause), case.name) for case in cases if cause in case.causes]
        return min(ranked)[1] if ranked else ""

    return [finding.model_copy(update={"notebook": best(finding.cause)}) for finding in findings]
