"""Shared buffers that a worker fills again once the trainer has let go of them.

Fresh shared memory costs a page fault every 4 KiB in each process, which is most of the price of
moving a batch. Here each worker owns its buffers, and both sides map each one once. A buffer's
first byte says whether it is on loan: the worker sets it, and the trainer's process clears it when
the last view of the contents dies. So there is no lock for a killed process to leave locked.
"""

import itertools
import mmap
import os
import re
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .parts import Bytes, Part

_ALIGN_BYTES = 64
# A buffer that this many messages in a row have not needed goes back to the system.
_IDLE_MESSAGES = 32
# Taken now, because a worker's collation runs with the attribute replaced.
_new_shared = torch.UntypedStorage._new_shared


def no_shared_memory(what: str, cause: BaseException) -> RuntimeError:
    return RuntimeError(
        f"Could not get shared memory for {what}: {cause}. If /dev/shm is full, enlarge it "
        "(docker run --shm-size=8g), or use fewer workers or smaller batches."
    )


def padded(size_bytes: int) -> int:
    """Where the next array in a buffer may start."""
    return size_bytes + -size_bytes % _ALIGN_BYTES


class Ticket(NamedTuple):
    """Where the parts of one message are, and what has changed among the sender's buffers."""

    sender: int
    places: list[tuple[int, int, int]]  # buffer, start, stop
    added: bytes
    retired: list[int]


class Lease:
    """The base of every array and tensor over one loan of a buffer, so it outlives them all."""

    def __init__(self, memory: Bytes) -> None:
        self.memory = memory
        self.__array_interface__ = memory.__array_interface__


class _Loan(Lease):
    """A lease in the trainer's process, whose end gives the buffer back."""

    def __init__(self, memory: Bytes) -> None:
        super().__init__(memory[_ALIGN_BYTES:])
        self.flag = memory[:1]
        self.pid = os.getpid()

    def __del__(self, getpid=os.getpid) -> None:  # type: ignore[no-untyped-def]
        # A forked child's copy of a batch must not give back what its parent still reads.
        if getpid() == self.pid:
            self.flag[0] = 0


def _as_bytes(storage: torch.UntypedStorage) -> Bytes:
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


class _Buffer:
    def __init__(self, number: int, size_bytes: int) -> None:
        try:
            self.storage = _new_shared(_ALIGN_BYTES + size_bytes)
        except RuntimeError as error:
            # PyTorch leaves behind the file that it could not fill, and names it in the error.
            for name in re.findall(r"</(torch_\w+)>", str(error)):
                Path("/dev/shm", name).unlink(missing_ok=True)
            raise no_shared_memory(f"a buffer of {size_bytes:,} bytes", error) from error
        self.number = number
        self.size_bytes = size_bytes
        self.memory = _as_bytes(self.storage)
        self.address = self.storage.data_ptr() + _ALIGN_BYTES
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self.last_message = 0
        self.sent = False
        self.announced = False

    @property
    def free(self) -> bool:
        return not self.memory[0] and not self.leases


class Pool:
    """A worker's buffers. It never waits for one: when all are held, it makes another."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._retired: list[int] = []
        self._made = 0
        self._messages = 0

    @property
    def in_use(self) -> bool:
        return bool(self._buffers or self._retired)

    def empty(self, size_bytes: int) -> Bytes:
        """Memory to build an array in, which `send` then has no need to copy."""
        return self._take(size_bytes)[1]

    def send(self, parts: Sequence[Part]) -> Ticket:
        """Put the parts on loan. `Mappings.open` must get every ticket, in order."""
        found = {i: place for i, part in enumerate(parts) if (place := self._find(part))}
        rest = {i: part for i, part in enumerate(parts) if i not in found}
        if rest:
            # One buffer for them all, since each buffer keeps a file open.
            sizes = [padded(part.array.nbytes) for part in rest.values()]
            buffer, memory = self._take(sum(sizes))
            for i, start in zip(rest, itertools.accumulate(sizes, initial=0), strict=False):
                stop = start + rest[i].array.nbytes
                rest[i].write(memory[start:stop])
                found[i] = (buffer, start, stop)
        used = {buffer for buffer, _, _ in found.values()}
        new = {buffer.number: buffer.storage for buffer in used if not buffer.announced}
        added = bytes(ForkingPickler.dumps(new)) if new else b""
        for buffer in used:
            buffer.memory[0] = 1
            buffer.sent = buffer.announced = True
        self._messages += 1
        for buffer in list(self._buffers):
            if self._messages - buffer.last_message > _IDLE_MESSAGES and buffer.free:
                self._retire(buffer)
        retired, self._retired = self._retired, []
        places = [(found[i][0].number, *found[i][1:]) for i in range(len(parts))]
        return Ticket(os.getpid(), places, added, retired)

    def _find(self, part: Part) -> tuple[_Buffer, int, int] | None:
        tensor = part.array
        if isinstance(tensor, torch.Tensor) and tensor.stride() == part.strides:
            if tensor.is_conj() or tensor.is_neg():
                return None
            for buffer in self._buffers:
                start = tensor.data_ptr() - buffer.address
                if 0 <= start < buffer.size_bytes and not buffer.sent:
                    return buffer, start, start + tensor.nbytes
        return None

    def _take(self, size_bytes: int) -> tuple[_Buffer, Bytes]:
        free = sorted((b for b in self._buffers if b.free), key=lambda b: b.size_bytes)
        buffer = next((b for b in free if b.size_bytes >= size_bytes), None)
        if buffer is None:
            # Replacing one that is too small keeps their number down when shapes vary.
            if free:
                self._retire(free.pop())
            buffer = _Buffer(self._made, size_bytes)
            self._made += 1
            self._buffers.append(buffer)
        lease = Lease(buffer.memory[_ALIGN_BYTES:])
        buffer.leases.add(lease)
        buffer.sent = False
        buffer.last_message = self._messages
        return buffer, np.asarray(lease)[:size_bytes]

    def _retire(self, buffer: _Buffer) -> None:
        self._buffers.remove(buffer)
        if buffer.announced:
            self._retired.append(buffer.number)


class Mappings:
    """The workers' buffers, as the trainer's process sees them."""

    def __init__(self) -> None:
        self._memory: dict[tuple[int, int], Bytes] = {}

    def open(self, ticket: Ticket) -> list[Bytes]:
        """Return the parts' bytes. They are not overwritten while any view of them lives."""
        for number in ticket.retired:
            self._memory.pop((ticket.sender, number), None)
        if ticket.added:
            for number, storage in ForkingPickler.loads(ticket.added).items():
                memory = self._memory[ticket.sender, number] = _as_bytes(storage)
                # Take the page faults here, in the background, and not at the trainer's first read.
                memory[:: mmap.PAGESIZE].max()
        numbers = {number for number, _, _ in ticket.places}
        loans = {n: np.asarray(_Loan(self._memory[ticket.sender, n])) for n in numbers}
        return [loans[number][start:stop] for number, start, stop in ticket.places]

    def clear(self) -> None:
        """Unmap every buffer, each as soon as the user holds nothing in it."""
        self._memory.clear()
