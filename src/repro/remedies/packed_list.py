"""A read-only list that workers share, because reading it writes to none of its pages."""

import mmap
import multiprocessing.context
import multiprocessing.reduction
import operator
import os
import pickle
import sys
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, overload

_T = TypeVar("_T")


class PackedList(Sequence[_T]):
    """`items`, each pickled into one block of shared memory and unpickled when it is read.

    Every read gives a new object, so a change made to it is not kept. A slice shares the block.
    The block has no name, and the system frees it with the last process that holds it.

    Args:
        items: Any iterable of picklable things. With a generator they never all exist at once. A
            list that is kept beside this one still takes its own memory.
    """

    def __init__(self, items: Iterable[_T] = ()) -> None:
        if isinstance(items, str | bytes | Mapping):
            raise TypeError(
                f"items is one {type(items).__name__}. Pass a list or a generator of items."
            )
        self._block = _pack(_pickled(index, item) for index, item in enumerate(items))
        self._rows = range(self._block.count)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> _T: ...

    @overload
    def __getitem__(self, index: slice) -> "PackedList[_T]": ...

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _view(self._block, self._rows[index])
        try:
            row = self._rows[operator.index(index)]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} items") from None
        return pickle.loads(self._block.record(row))

    def __iter__(self) -> Iterator[_T]:
        return map(pickle.loads, map(self._block.record, self._rows))

    def __repr__(self) -> str:
        return f"<PackedList of {len(self):,} items, in a block of {self.nbytes:,} bytes>"

    @property
    def nbytes(self) -> int:
        """The size of the shared block."""
        return len(self._block.bytes)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Only a process that is being started can inherit a descriptor, and not on Windows. Any
        # other pickle may outlive this process, so it holds the items.
        if multiprocessing.context.get_spawning_popen() and sys.platform != "win32":
            return _view, (self._block, self._rows)
        return _from_records, ([bytes(self._block.record(row)) for row in self._rows],)


class _Block:
    """A mapped file of `count` records, followed by their bounds. It owns `descriptor`."""

    def __init__(self, descriptor: int, count: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.descriptor, self.count = descriptor, count
        self.bytes = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        self._bounds = self.bytes[-8 * (count + 1) :].cast("q")

    def record(self, row: int) -> memoryview:
        return self.bytes[self._bounds[row] : self._bounds[row + 1]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (multiprocessing.reduction.DupFd(self.descriptor), self.count)


def _pickled(index: int, item: object) -> bytes:
    try:
        return pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"item {index} can't be pickled: {error}. Define its functions and classes, such as a "
            "custom reader, at the top level of a module, and keep open files out of it."
        ) from error


def _pack(records: Iterable[bytes]) -> _Block:
    # Not in /dev/shm, which is small in containers and which the workers need for their batches.
    with (
        os.fdopen(os.memfd_create("PackedList"), "w+b")
        if hasattr(os, "memfd_create")  # conda-forge's Python lacks it, on Linux too.
        else tempfile.TemporaryFile()
    ) as file:
        bounds = array("q", [0])
        for record in records:
            bounds.append(bounds[-1] + file.write(record))
        file.write(bytes(-bounds[-1] % bounds.itemsize))
        file.write(bounds)
        file.flush()
        block = _Block(os.dup(file.fileno()), len(bounds) - 1)
    # A page is charged to those who have read it. Left unread here, it would look to every
    # memory monitor like growth in whichever worker came to it first.
    bytes(block.bytes[:: mmap.PAGESIZE])
    return block


def _inherit(handle: Any, count: int) -> _Block:
    descriptor = handle.detach()
    os.set_inheritable(descriptor, False)
    return _Block(descriptor, count)


def _view(block: _Block, rows: range) -> PackedList[Any]:
    packed: PackedList[Any] = PackedList.__new__(PackedList)
    packed._block, packed._rows = block, rows
    return packed


def _from_records(records: list[bytes]) -> PackedList[Any]:
    return _view(_pack(records), range(len(records)))
