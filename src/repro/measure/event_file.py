"""Read the file that the probe appends its events to."""

from pathlib import Path
from typing import BinaryIO

from repro.probe.events import FILE_NAME

_ROTATE_BYTES = 4 * 2**20


class EventFile:
    """The lines of a file that others append to, kept from growing by unlinking it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._file: BinaryIO | None = None
        # A writer may have opened the old file just before it was unlinked.
        self._old: BinaryIO | None = None

    def lines(self) -> list[bytes]:
        found = self._read(self._old)
        if not self._file and self._path.exists():
            self._file = self._path.open("rb")
        found += self._read(self._file)
        if self._file and self._file.tell() > _ROTATE_BYTES:
            self._path.unlink()
            if self._old:
                self._old.close()
            self._old, self._file = self._file, None
        return found

    @staticmethod
    def _read(file: BinaryIO | None) -> list[bytes]:
        lines = file.readlines() if file else []
        if file and lines and not lines[-1].endswith(b"\n"):
            file.seek(-len(lines.pop()), 1)
        return lines

    def close(self) -> None:
        for file in filter(None, (self._file, self._old)):
            file.close()
