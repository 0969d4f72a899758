"""Queued patches, in the private memory of the trainer's process.

There the user can keep a patch for ever without holding up a worker, and /dev/shm stays small.
"""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..transport.buffers import Lease, padded
from ..transport.parts import Bytes, join
from . import allocator


class Stored(NamedTuple):
    """A queued patch. It stays pickled, because its size is then known to the byte."""

    skeleton: bytes
    parts: list[Bytes]

    @property
    def size_bytes(self) -> int:
        return len(self.skeleton) + sum(part.nbytes for part in self.parts)

    def open(self) -> Any:
        return join(self.skeleton, self.parts)


class Store:
    """Reuses the memory of patches that the user has dropped, which spares its page faults."""

    def __init__(self) -> None:
        self._spare: deque[Bytes] = deque()

    def rest(self) -> None:
        """Between epochs, let the kernel take the spare memory should it run short."""
        allocator.advise(list(self._spare), allocator.FREE)

    @contextlib.contextmanager
    def hidden_from_forks(self) -> Iterator[None]:
        """Or new workers would keep a copy of each spare block that is filled again."""
        blocks = list(self._spare)
        try:
            allocator.advise(blocks, allocator.WIPE_ON_FORK)
            yield
        finally:
            allocator.advise(blocks, allocator.KEEP_ON_FORK)

    def copy(self, patch: Stored, *, spare_bytes: int) -> Stored:
        """Return a private copy, and keep at most `spare_bytes` for later ones."""
        if not patch.parts:
            return patch
        *starts, size_bytes = itertools.accumulate(
            (padded(part.nbytes) for part in patch.parts), initial=0
        )
        block = self._spare.pop() if self._spare else None
        if block is None or len(block) != size_bytes:
            self._spare.clear()
            block = np.empty(size_bytes, np.uint8)
        while len(self._spare) * size_bytes > max(spare_bytes, 0):
            self._spare.popleft()
        lease = Lease(block)
        weakref.finalize(lease, _give_back, weakref.ref(self), block)
        memory = np.asarray(lease)
        copies = [memory[at : at + len(part)] for at, part in zip(starts, patch.parts, strict=True)]
        for copy, part in zip(copies, patch.parts, strict=True):
            np.copyto(copy, part)
        return Stored(patch.skeleton, copies)


def _give_back(owner: "weakref.ref[Store]", block: Bytes) -> None:
    if store := owner():
        store._spare.append(block)
