"""Have a run that is being watched save its `result.json` now, from another process.

The watcher locks the run's folder. A request sets the file's time to zero, and a save undoes that.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

_PATIENCE_S = 10


@contextlib.contextmanager
def held(folder: Path) -> Iterator[bool]:
    """Lock the folder, and yield whether another process already had."""
    descriptor, taken = os.open(folder, os.O_RDONLY), False
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some network file systems have no locks.
            taken = isinstance(error, BlockingIOError)
        yield taken
    finally:
        os.close(descriptor)


def is_asked(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return (folder / "result.json").stat().st_mtime == 0
    return False


def refresh(folder: Path) -> None:
    """Return at once if the run is over, or if it is someone else's."""
    until_s = time.monotonic() + _PATIENCE_S
    with contextlib.suppress(OSError), held(folder) as is_live:
        if is_live:
            os.utime(folder / "result.json", (0, 0))
            while is_asked(folder) and time.monotonic() < until_s:
                time.sleep(0.05)
