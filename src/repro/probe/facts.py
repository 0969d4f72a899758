"""Library versions and failures, in forms that are safe to post."""

from __future__ import annotations

import os
import re
import signal
import sys
import traceback
from typing import Any

LIBRARIES = (
    "numpy",
    "scipy",
    "torch",
    "monai",
    "torchio",
    "SimpleITK",
    "nibabel",
    "tifffile",
    "imagecodecs",
    "openslide",
    "numba",
    "lightning",
    "pytorch_lightning",
    "batchgenerators",
    "batchgeneratorsv2",
)
# The `--with` requirements in force, separated by spaces.
WITH_VARIABLE = "REPRO_WITH"
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (\S+)$', re.MULTILINE)


def versions() -> dict[str, str]:
    """The versions of the libraries that this process has imported."""
    from importlib import metadata

    found = {}
    for name in filter(sys.modules.__contains__, LIBRARIES):
        own = vars(sys.modules[name]).get("__version__")
        # The first on the path is the one that was imported.
        installed = (each.version for each in metadata.distributions(name=name))
        found[name] = str(own or next(installed, "unknown"))
    listed = {name.lower().replace("_", "-") for name in LIBRARIES}
    asked = {each.partition("==")[0] for each in os.environ.get(WITH_VARIABLE, "").split()}
    for name in sorted(asked - listed):
        # A distribution's name need not be its module's.
        first = next(iter(metadata.distributions(name=name)), None)
        if first and any(f.parts[0].partition(".")[0] in sys.modules for f in first.files or ()):
            found[name] = first.version
    return found


def _file(path: str) -> str:
    library = re.search(r"[/\\](?:site|dist)-packages[/\\](.*\.py)$", path)
    return library[1] if library else "(outside the libraries)"


def failure(error: BaseException) -> dict[str, Any]:
    """An exception's type and frames, with those of a worker that it came from, but no message."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    frames = [f"{_file(path)}:{line} in {name}" for path, line, name in _FRAME.findall(text)]
    killed = re.search(r"is killed by signal: ([\w ]+)", text)
    names = {signal.strsignal(each): each.name for each in signal.Signals}
    return {
        "kind": type(error).__name__,
        "frames": [frame for frame in frames if not frame.endswith(" in timed")][-8:],
        "signal": names.get(killed[1]) if killed else None,
    }
