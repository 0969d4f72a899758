"""Where generated inputs live, and how they get there whole."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def data_folder() -> Path:
    """`REPRO_DATA` if set, else `data/` in the working folder (or beside `notebooks/`)."""
    here = Path.cwd()
    root = here.parent if here.name == "notebooks" else here
    return Path(os.environ.get("REPRO_DATA") or root / "data").absolute()


def generated(name: str, write: Callable[[Path], object]) -> Path:
    """Return the data folder's file `name`, calling `write(path)` first if it is not there.

    The name must spell out everything that the contents depend on. The file appears only once
    whole, and a second caller waits for the first instead of writing it again.
    """
    path = data_folder() / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    # Writers choose a format by the suffix, so the mark goes in front.
    partial = path.with_name(f".partial-{path.name}")
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            try:
                write(partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path
