"""How an array lies in its file, and reading a box out of it.

In plain C order a crop's rows are scattered over the volume, and the deeper the scan, the more
pages it touches. So a volume is cut across its last two axes into columns, each stored in C
order. A crop is then a few unbroken runs of bytes, whatever the size of the volume.
"""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Box = tuple[slice, ...]

ROWS, COLUMNS = 32, 64


def is_volume(shape: tuple[int, ...]) -> bool:
    """Channels and at least three axes. Anything else stays in C order."""
    return len(shape) > 3


def tiles(array: Array) -> Iterator[Array]:
    """The array's parts, in the order in which they are stored."""
    if not is_volume(array.shape):
        yield array
        return
    for row, column in product(range(0, array.shape[-2], ROWS), range(0, array.shape[-1], COLUMNS)):
        yield array[..., row : row + ROWS, column : column + COLUMNS]


@dataclass
class Tiled:
    """An array whose `tiles` lie one after another in a mapped file."""

    mapping: mmap.mmap
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def copy_to(self, out: Array, box: Box) -> None:
        """Fill `out` from a box, given with both ends on every axis."""
        if not is_volume(self.shape):
            out[...] = np.ndarray(self.shape, self.dtype, self.mapping, self.offset)[box]
            return
        *lead, height, width = self.shape
        column_bytes = math.prod(lead) * self.dtype.itemsize
        copies = []
        for (top, rows, *row_parts), (left, columns, *column_parts) in product(
            _spans(box[-2], ROWS, height), _spans(box[-1], COLUMNS, width)
        ):
            offset = self.offset + (top * width + left * rows) * column_bytes
            tile = np.ndarray((*lead, rows, columns), self.dtype, self.mapping, offset)
            if out.shape != self.shape:
                self._request(offset, tile.strides, box)
            source, target = zip(row_parts, column_parts, strict=True)
            copies.append((out[(..., *target)], tile[(*box[:-2], *source)]))
        for destination, voxels in copies:
            destination[...] = voxels

    def _request(self, offset: int, strides: tuple[int, ...], box: Box) -> None:
        """Ask for the box's pages at once. Left to guess, the kernel reads far around each."""
        length = (box[1].stop - box[1].start) * strides[1]
        for channel in range(box[0].start, box[0].stop):
            start = offset + channel * strides[0] + box[1].start * strides[1]
            spare = start % mmap.PAGESIZE
            self.mapping.madvise(mmap.MADV_WILLNEED, start - spare, length + spare)


def _spans(wanted: slice, step: int, size: int) -> Iterator[tuple[int, int, slice, slice]]:
    """Along one axis, each tile's start and length, the part wanted, and where that part goes."""
    for start in range(wanted.start // step * step, wanted.stop, step):
        first, last = max(start, wanted.start), min(start + step, wanted.stop)
        yield (
            start,
            min(step, size - start),
            slice(first - start, last - start),
            slice(first - wanted.start, last - wanted.start),
        )
