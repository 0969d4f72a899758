"""What a notebook is run with: its parameters, its data, and the room that they need."""

import ast
import os
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from repro.analysis import units
from repro.errors import InputError
from repro.inputs.store import data_folder
from repro.measure.environment import environment
from repro.measure.trials import default_memory_cap
from repro.notebook import display
from repro.probe.facts import WITH_VARIABLE
from repro.records import Result
from repro.report import text
from repro.report.folder import now
from repro.report.privacy import Scrubber
from repro.runner import parameters
from repro.runner.cases import Notebook, find_notebook, read_notebook
from repro.runner.run import NOTEBOOK_VARIABLE

_T = TypeVar("_T")
Items = list[dict[str, Path]]


def _own_notebook(name: str) -> Notebook:
    for path in (os.environ.get(NOTEBOOK_VARIABLE), f"{name}.ipynb"):
        if path and Path(path).is_file():
            return read_notebook(Path(path))
    return find_notebook(name)


def _injected_names(namespace: Mapping[str, Any]) -> list[str]:
    """The names that plain papermill injected: it lets a misspelt one through."""
    cells = [cell for cell in namespace.get("In", ()) if cell.startswith("# Parameters\n")]
    nodes = [node for cell in cells for node in ast.walk(ast.parse(cell))]
    return [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


class Setting:
    """`namespace` is the notebook's `globals()`. Its parameters are checked and converted there."""

    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        self._notebook = notebook = _own_notebook(name)
        names = [*notebook.parameters, *_injected_names(namespace)]
        given = {name: namespace[name] for name in names if name in namespace}
        self._values = parameters.check(notebook.parameters, given)
        namespace.update(self._values)
        self.size: str = self._values.get("size", "quick")
        self.scrub = Scrubber()
        self.scrub.hide(v for k, v in self._values.items() if notebook.parameters[k].is_private(v))
        self.result = Result(
            case=notebook.case,
            started=now(),
            environment=environment(),
            parameters=parameters.public(notebook.parameters, self._values),
            rerun=self._command(self._values),
        )
        self.cores = self.result.environment.cores

    def _command(self, values: Mapping[str, Any]) -> str:
        notebook = self._notebook
        target = notebook.case.name if notebook.is_shipped else "notebook.ipynb"
        releases = os.environ.get(WITH_VARIABLE, "").split()
        command = parameters.command(target, notebook.parameters, values)
        return command + "".join(f" --with {shlex.quote(release)}" for release in releases)

    def by_size(self, smoke: _T, quick: _T, reported: _T) -> _T:
        return {"smoke": smoke, "quick": quick, "reported": reported}[self.size]

    def value(self, name: str, smoke: _T, quick: _T, reported: _T, least: float = 1) -> _T:
        """Parameter `name`, or where it is None, this size's value. It is recorded as effective.

        A number below `least`, alone or in a list, is refused, and so is an empty list.
        """
        given = self._values.get(name)
        value: Any = self.by_size(smoke, quick, reported) if given is None else given
        items = value if isinstance(value, list) else [value]
        if given == [] or any(
            type(n) in (int, float) and n < least for n in items if given is not None
        ):
            raise InputError(f"parameter {name} is {value!r}, but must be at least {least:g}")
        self.result.parameters[name] = value
        return value  # type: ignore[no-any-return]

    def needs(self, *, disk_bytes: float, memory_bytes: float, minutes: float) -> None:
        """State what the run will take, and refuse at once if the disk can't hold it."""
        folder = next(p for p in (data_folder(), *data_folder().parents) if p.exists())
        free = shutil.disk_usage(folder).free
        if disk_bytes > free:
            raise InputError(
                f"this run needs {units.size(disk_bytes)} of disk, and {folder} has "
                f"{units.size(free)} free. Choose a smaller size, or set REPRO_DATA to another disk"
            )
        cap = default_memory_cap()
        message = (
            f"This run needs about {units.size(disk_bytes)} of disk, {units.size(memory_bytes)} of "
            f"memory and {max(1, round(minutes))} min."
        )
        if self.size != "smoke":
            message += " Where a claim needs further rounds, its trials take up to 3 times as long."
        if memory_bytes > cap:
            message += f" A variant that passes {units.size(cap)} will be stopped there."
        display.markdown(text.inline(message))
        if self.size == "reported" or minutes > 10:
            display.tell(message)

    def synthetic(self, description: str) -> None:
        """Say that the data are synthetic, and describe them."""
        self.result.data, self.result.synthetic = f"synthetic, {description}", True

    def own_files(self, paths: Iterable[Path], description: str, like: str = "") -> None:
        """Say that the data are the user's, and keep their names out of the run's folder.

        `like` is the value of that parameter which makes synthetic data of the same kind.
        """
        self.scrub.hide(paths)
        self.result.data, self.result.synthetic = f"the user's own, {description}", False
        if like:
            declared = self._notebook.parameters
            values = {k: v for k, v in self._values.items() if not declared[k].is_private(v)}
            self.result.rerun_synthetic = self._command({**values, parameters.LIKE: like})

    def volumes(self, make_synthetic: Callable[[], Items]) -> Items:
        """The files that `images` and `labels` name; or those that `like` describes; or else
        `make_synthetic()`. The user's own items have a `label` only if labels were given.
        """
        from repro.inputs import lookalike, volumes

        images, labels, like = (self._values.get(key, "") for key in ("images", "labels", "like"))
        if images or labels:
            items = volumes.find_volumes(images, labels)
            paths = [path for item in items for path in item.values()]
            self.own_files(paths, lookalike.summary(items), lookalike.describe(items))
        else:
            items = lookalike.make_like(like) if like else make_synthetic()
            self.synthetic(lookalike.summary(items))
        return items

    def look(self, images: Mapping[str, Any]) -> None:
        """Show images side by side. A user's own are left out of the saved notebook."""
        display.picture(display.side_by_side(images), public=self.result.synthetic)
