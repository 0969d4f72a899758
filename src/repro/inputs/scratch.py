"""A temporary folder that even SIGKILL does not leave for good: the next of its kind removes it."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK, _READY = ".lock", ".locked"


class Scratch(tempfile.TemporaryDirectory[str]):
    def __init__(self, prefix: str, parent: Path | None = None) -> None:
        super().__init__(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
        self.path, self._prefix = Path(self.name), prefix
        self._lock = FileLock(self.path / _LOCK)
        self._lock.acquire()
        # Until the lock is held, another process would take this folder for an abandoned one.
        (self.path / _READY).touch()
        self.others_in_use()

    def others_in_use(self) -> int:
        """Count this user's other folders of the kind, and remove those whose process has died."""
        count = 0
        for other in set(self.path.parent.glob(f"{self._prefix}*")) - {self.path}:
            with contextlib.suppress(OSError):
                if other.lstat().st_uid == os.getuid() and (other / _READY).exists():
                    try:
                        with FileLock(other / _LOCK, timeout=0):
                            shutil.rmtree(other)
                    except Timeout:
                        count += 1
        return count
