"""Start a new case from the starter notebook, or from a copy of another case."""

import json
from pathlib import Path

from repro.errors import InputError
from repro.runner.cases import find_notebook, read_notebook

STARTER = Path(__file__).with_name("starter.ipynb")


def new_notebook(name: str, source: str | None = None) -> Path:
    """Write `NAME.ipynb` in `./notebooks` if there is one, or else in the working folder."""
    name = name.removesuffix(".ipynb")
    if not name.isidentifier() or name == "all":
        raise InputError(f"{name!r} can't name a case: use letters, digits and underscores")
    original = find_notebook(source) if source else read_notebook(STARTER)
    content = json.loads(original.path.read_bytes())
    for cell in content["cells"]:
        text = "".join(cell["source"])
        text = text.replace(f'Investigation("{original.case.name}"', f'Investigation("{name}"')
        cell["source"] = text.splitlines(keepends=True)
    path = Path("notebooks" if Path("notebooks").is_dir() else "", f"{name}.ipynb")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(json.dumps(content, indent=1, ensure_ascii=False) + "\n")
    except FileExistsError as error:
        raise InputError(f"{path} exists already: choose another name") from error
    return path
