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
_STANDARD = traceback.__file__.rpartition("traceback.py")[0]
_ABOUT = {
    "open files": r"too many open files|received 0 items of ancdata",
    "shared memory": r"shared memory|</torch_|bus error",
    "memory": r"MemoryError|allocate memory|unable to allocate|out of memory",
    "timeout": r"DataLoader timed out",
    "worker": r"DataLoader worker \(pid|background worker",
}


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


def library_file(path: str) -> str | None:
    """A file's place in an installed library or the standard one. None for the user's own."""
    if installed := re.search(r"[/\\](?:site|dist)-packages[/\\](.*\.pyx?)$", path):
        return installed[1]
    if path.startswith(_STANDARD):
        return path[len(_STANDARD) :]
    return path if path.startswith("<frozen ") else None


def frame_text(path: str, line: object, function: str) -> str:
    return f"{library_file(path) or '(outside the libraries)'}:{line} in {function}"


def failure(error: BaseException) -> dict[str, Any]:
    """An exception's type and frames, with those of a worker that it came from, but no message."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    frames = [frame_text(*frame) for frame in _FRAME.findall(text)]
    # Quoted source lines are indented, and may mention anything.
    messages = "\n".join(line for line in text.splitlines() if not line.startswith(" "))
    topics = (about for about, words in _ABOUT.items() if re.search(words, messages, re.I))
    killed = re.search(r"is killed by signal: ([\w ]+)", text)
    names = {signal.strsignal(each): each.name for each in signal.Signals}
    return {
        "kind": type(error).__name__,
        "frames": [frame for frame in frames if not frame.endswith(" in timed")][-8:],
        "signal": names.get(killed[1]) if killed else None,
        "about": next(topics, None),
    }
