"""Gather the chosen patches in one array, with no second copy of them at any time."""

import heapq
import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cutter import Cutter
from .options import Options

MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # named from Python 3.13 on


def passing(sums: NDArray[Any], options: Options) -> NDArray[np.intp]:
    if options.threshold is None:
        return np.arange(len(sums))
    return np.flatnonzero(sums < options.threshold)


def ranks(sums: NDArray[Any], options: Options) -> NDArray[Any]:
    """Sort keys, lowest first. A sum that is not a number comes last."""
    keys = sums if options.sort_fn == "min" else -sums
    return np.where(np.isnan(keys), np.inf, keys) if keys.dtype.kind == "f" else keys


def filler_count(found: int, options: Options) -> int:
    """How many constant patches GridPatch appends."""
    return options.num_patches - found if options.num_patches and options.threshold is None else 0


def gather(cutter: Cutter, options: Options) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The patches, and their (row, column) corners."""
    most = min(options.num_patches or cutter.count, cutter.count)
    filler = filler_count(most, options)
    shape = (most + max(cutter.run_length, filler), *cutter.patch_shape)
    memory = _reserve(math.prod(shape) * cutter.level.dtype.itemsize)
    patches = np.frombuffer(memory, cutter.level.dtype).reshape(shape)
    numbers = (_best if options.sort_fn else _first)(cutter, options, patches, most)
    patches = patches[: len(numbers) + filler]
    patches[len(numbers) :] = cutter.fill
    _release(memory, patches.nbytes)
    locations = cutter.locations(np.array(numbers, np.int64))
    return patches, np.pad(locations, [(0, filler), (0, 0)])


def _first(cutter: Cutter, options: Options, patches: NDArray[Any], most: int) -> list[int]:
    numbers: list[int] = []
    for run in cutter.runs():
        free = patches[len(numbers) :]
        kept = passing(cutter.cut(*run, free), options)[: most - len(numbers)]
        for place, patch in enumerate(kept.tolist()):
            if place != patch:
                free[place] = free[patch]
        numbers += cutter.numbers(*run)[kept].tolist()
        if len(numbers) == most:
            break
    return numbers


def _best(cutter: Cutter, options: Options, patches: NDArray[Any], most: int) -> list[int]:
    scratch = patches[most:]
    # The heap's top is the next to go: the worst sum and, among equals, the latest patch.
    heap: list[tuple[float, int, int]] = []
    for run in cutter.runs():
        sums = cutter.cut(*run, scratch)
        keys, numbers = ranks(sums, options).tolist(), cutter.numbers(*run).tolist()
        for patch in passing(sums, options).tolist():
            if len(heap) < most:
                slot = len(heap)
            elif -keys[patch] > heap[0][0]:
                slot = heapq.heappop(heap)[2]
            else:
                continue
            heapq.heappush(heap, (-keys[patch], -numbers[patch], slot))
            patches[slot] = scratch[patch]
    heap.sort(reverse=True)
    _reorder(patches, [slot for _, _, slot in heap], spare=scratch[0])
    return [-number for _, number, _ in heap]


def _reorder(patches: NDArray[Any], sources: list[int], spare: NDArray[Any]) -> None:
    """`patches[:] = patches[sources]` in place, by walking each cycle of the permutation."""
    for start in range(len(sources)):
        if sources[start] == start:
            continue
        spare[...] = patches[start]
        place = start
        while (source := sources[place]) != start:
            patches[place] = patches[source]
            sources[place], place = place, source
        patches[place] = spare
        sources[place] = place


def _reserve(size: int) -> mmap.mmap:
    """Addresses for the most patches that could be kept. Only those written take memory.

    How many pass a threshold is known only at the end, and growing an array would copy it.
    `np.empty` will not do: Linux refuses it for a slide that is larger than the machine's memory.
    """
    if sys.platform != "linux":
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _release(memory: mmap.mmap, used: int) -> None:
    """Give back the pages after the last patch, which served as scratch."""
    start = used + -used % mmap.PAGESIZE
    if sys.platform == "linux" and start < len(memory):
        memory.madvise(mmap.MADV_DONTNEED, start)
