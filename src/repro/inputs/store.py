"""Where generated inputs live, and how they get there whole."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from repro.errors import InputError
from repro.inputs.scratch import Scratch


def working_folder() -> Path:
    """The current folder, or the one above `notebooks/`, where JupyterLab starts its kernels."""
    here = Path.cwd()
    return here.parent if here.name == "notebooks" else here


def data_folder() -> Path:
    """`REPRO_DATA` if set, else `data/` in the working folder."""
    return Path(os.environ.get("REPRO_DATA") or working_folder() / "data").absolute()


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # NumPy's short writes carry no error number.
        if error.errno not in (None, errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"can't write in {data_folder()}: {error.strerror or error}. "
            "Set REPRO_DATA to another folder"
        ) from error


def generated(name: str, write: Callable[[Path], object]) -> Path:
    """Return the data folder's file `name`, calling `write(path)` first if it is not there.

    The name must spell out everything that the contents depend on. The file appears only once
    whole, and a second caller waits for the first instead of writing it again.
    """
    path = data_folder() / name
    if path.exists():
        return path
    # Writers choose a format by the suffix, so the mark goes in front.
    partial = path.with_name(f".partial-{path.name}")
    with _writing():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                try:
                    write(partial)
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
    return path


def data_scratch(prefix: str) -> Scratch:
    """A temporary folder for large files, on the data's disk."""
    with _writing():
        data_folder().mkdir(parents=True, exist_ok=True)
        return Scratch(prefix, data_folder())
