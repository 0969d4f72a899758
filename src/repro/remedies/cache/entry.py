"""One cached value in one file, which appears whole or not at all.

The file is a signature, the large arrays, compressed JSON and that JSON's length. The JSON comes
last and carries a checksum, so a file that was cut short does not open.
"""

import json
import mmap
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from .codec import Decoder, Encoder
from .sources import Stamps

SIGNATURE = b"\x89MappedCache\r\n\x1a\n"
SUFFIX = ".mapped"
_LENGTH_BYTES = 8


class Entry:
    """An open file. It stays readable even if it is replaced or pruned meanwhile."""

    def __init__(self, path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length = int.from_bytes(self._mapping[-_LENGTH_BYTES:], "little")
        header = json.loads(
            zlib.decompress(self._mapping[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
        )
        if header["voxel_bytes"] != len(self._mapping) - len(SIGNATURE) - length - _LENGTH_BYTES:
            raise ValueError(f"{path} has the wrong size")
        self.path = path
        self.build_id: str = header["build_id"]
        self.stamps: Stamps = header["stamps"]
        self.tree = header["tree"]
        self.decoder = Decoder(header["table"], self._mapping, len(SIGNATURE))

    def read(self) -> Any:
        return self.decoder.decode(self.tree)


def open_entry(path: Path) -> Entry | None:
    """None if the file is missing or damaged: either way it has to be built."""
    try:
        return Entry(path)
    except (FileNotFoundError, ValueError, zlib.error):
        return None


def write_entry(path: Path, value: Any, stamps: Stamps) -> None:
    """Store `value`. The caller holds `building(path)`."""
    encoder = Encoder()
    build_id = uuid.uuid4().hex[:16]
    header = {"build_id": build_id, "stamps": stamps, "tree": encoder.encode(value)}
    # A name of its own keeps two writers apart even where the file system ignores locks.
    partial = path.with_name(f"{path.name}.{build_id}.partial")
    try:
        with partial.open("xb") as file:
            file.write(SIGNATURE)
            file.writelines(encoder.chunks())
            header.update(table=encoder.table, voxel_bytes=file.tell() - len(SIGNATURE))
            packed = zlib.compress(json.dumps(header, separators=(",", ":")).encode(), 9)
            file.write(packed + len(packed).to_bytes(_LENGTH_BYTES, "little"))
            file.flush()
            # Or a power cut could leave the name in place with the voxels unwritten.
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def building(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Be the only builder of `path`, or raise `filelock.Timeout` if busy and not waiting.

    The lock saves repeated work. Nothing depends on it for being right, so its file can go.
    """
    lock = path.with_name(f"{path.name}.lock")
    with FileLock(lock, timeout=-1 if wait else 0):
        try:
            for left_by_killed_builder in path.parent.glob(
                f"{path.name}.{'[0-9a-f]' * 16}.partial"
            ):
                if is_ours(left_by_killed_builder):
                    left_by_killed_builder.unlink(missing_ok=True)
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def is_ours(path: Path) -> bool:
    """Whether this is a plain file that starts as ours do, as far as it was written."""
    try:
        if path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            return SIGNATURE.startswith(file.read(len(SIGNATURE)))
    except FileNotFoundError:
        return False
