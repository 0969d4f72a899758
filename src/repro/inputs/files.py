"""Turn a file, a folder or a glob into the list of files that it means."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from repro.errors import InputError


def natural_order(path: Path) -> list[int | str]:
    """Sort key under which `volume-2` comes before `volume-10`."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def find_files(
    where: str,
    suffixes: Sequence[str],
    what: str,
    is_series: Callable[[Path], bool] = lambda folder: False,
) -> list[Path]:
    """The files that parameter `what` names, in natural order.

    Hidden files and those with other suffixes are passed over in a folder or glob. A folder for
    which `is_series` holds is one item.
    """

    def wanted(path: Path) -> bool:
        return is_series(path) if path.is_dir() else path.name.lower().endswith(tuple(suffixes))

    path = Path(where).expanduser()
    try:
        if path.is_dir():
            candidates = [child for child in path.iterdir() if not child.name.startswith(".")]
            # A stray DICOM file does not make a folder of volumes a series.
            if not any(wanted(child) for child in candidates if child.is_file()) and is_series(
                path
            ):
                candidates = [path]
        elif path.exists():
            candidates = [path]
        else:
            # Path.glob takes no absolute pattern.
            candidates = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
            if not candidates:
                raise InputError(f"{what}: {where} does not exist, and matches no file")
        found = sorted((item.absolute() for item in candidates if wanted(item)), key=natural_order)
    except OSError as error:
        raise InputError(f"{what}: can't read {error.filename}: {error.strerror}") from error
    if not found:
        folders = sorted(item.name for item in candidates if item.is_dir())
        hint = f". Name one of its folders, such as {', '.join(folders[:4])}" if folders else ""
        raise InputError(f"{what}: {where} has no file that ends in {', '.join(suffixes)}{hint}")
    for item in found:
        if not os.access(item, os.R_OK):
            raise InputError(f"{what}: can't read {item}: no permission, or a broken link")
    return found
