"""Inside the watched processes: time batches and transforms, and emit events.

The probe also runs in training environments that lack repro, so it uses only the standard library
of Python 3.9, and relative imports. `environment()` attaches it to a process and its descendants.
"""

from __future__ import annotations

import os
from pathlib import Path

from .events import FOLDER_VARIABLE
from .hooks import install
from .loaders import watched
from .stages import stage
from .state import follow_process

__all__ = ["FOLDER_VARIABLE", "environment", "follow_process", "install", "stage", "watched"]


def environment(folder: str = "") -> dict[str, str]:
    """This process's environment, changed so that Python starts with the probe attached."""
    paths = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH", "")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        FOLDER_VARIABLE: folder,
    }
