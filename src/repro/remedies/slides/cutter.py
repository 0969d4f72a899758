"""Cut a level into patches, a run of neighbours at a time, decoding each tile once."""

import math
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .grid import CONSTANT, Axis
from .level import Level, open_level
from .options import Options
from .scatter import scatter

RUN_BYTES = 16 * 2**20
# Decoded tiles that wait for a later patch. Those for the next row of patches may not take all of
# the room, so that on a very wide slide the next run in this row still finds its tiles.
KEPT_BYTES = 128 * 2**20
KEPT_FOR_LATER_ROWS = 7 / 8
DECODING_BYTES = 32 * 2**20
# Between two decodes a thread holds the interpreter's lock, which bounds how many can help.
MAX_THREADS = 8


@dataclass(frozen=True)
class Columns:
    """Neighbouring columns of the grid. With a row, they make a run of patches."""

    patches: range
    spans: NDArray[np.int64]
    tiles: list[int]
    padded: bool


def default_threads() -> int:
    """One in a worker, whose siblings use the other cores; else as many as PyTorch may use."""
    if multiprocessing.current_process().daemon:
        return 1
    return min(torch.get_num_threads(), MAX_THREADS)


@contextmanager
def open_cutter(path: str | os.PathLike[str], options: Options) -> Iterator["Cutter"]:
    with open_level(path, options.level) as level:
        threads = min(options.threads or default_threads(), DECODING_BYTES // level.tile_bytes)
        # The pool lasts for one call, so none is ever inherited through a fork.
        with ThreadPoolExecutor(max(threads - 1, 1)) as pool:
            yield Cutter(level, options, pool, helpers=threads - 1)


class Cutter:
    def __init__(
        self, level: Level, options: Options, pool: ThreadPoolExecutor, helpers: int
    ) -> None:
        self.level, self._pool, self._helpers = level, pool, helpers
        self.rows, self.columns = (Axis(level.shape[axis], options, axis) for axis in (0, 1))
        self.count = len(self.rows.starts) * len(self.columns.starts)
        self.patch_shape = (level.channels, self.rows.size, self.columns.size)
        self.patch_bytes = math.prod(self.patch_shape) * level.dtype.itemsize
        self.fill = _fill_value(options.constant_values, level.dtype)
        self._summed = options.threshold is not None or options.sort_fn is not None
        self._sum_type = np.float64 if level.dtype.kind == "f" else np.int64

        across = len(self.columns.starts)
        # A caller who wants the first few patches should not pay for a whole run.
        wanted = options.num_patches if options.threshold is None and not options.sort_fn else None
        longest = max(min(RUN_BYTES // self.patch_bytes, wanted or across), 1)
        self.run_length = math.ceil(across / math.ceil(across / longest))
        self._groups = [
            self._columns(range(first, min(first + self.run_length, across)))
            for first in range(0, across, self.run_length)
        ]
        self._tile_rows = [
            _tiles(self.rows.sources(row), level.tile_shape[0])
            for row in range(len(self.rows.starts))
        ]
        self._last_row = {tile: row for row, tiles in enumerate(self._tile_rows) for tile in tiles}
        self._last_patch = {
            tile: group.patches[-1] for group in self._groups for tile in group.tiles
        }
        self._kept: dict[tuple[int, int], NDArray[Any]] = {}
        self._lock = threading.Lock()

    def _columns(self, patches: range) -> Columns:
        sources = np.concatenate([self.columns.sources(patch) for patch in patches])
        tiles = _tiles(sources, self.level.tile_shape[1])
        return Columns(patches, self.columns.spans(patches), tiles, CONSTANT in sources)

    def runs(self) -> Iterator[tuple[int, Columns]]:
        """Every run, in row-major order."""
        return ((row, group) for row in range(len(self.rows.starts)) for group in self._groups)

    def lone_run(self, number: int) -> tuple[int, Columns]:
        row, column = divmod(number, len(self.columns.starts))
        return row, self._columns(range(column, column + 1))

    def scratch(self) -> NDArray[Any]:
        """Room for one run."""
        return np.empty((self.run_length, *self.patch_shape), self.level.dtype)

    def numbers(self, row: int, columns: Columns) -> NDArray[np.int64]:
        """The run's places in row-major order."""
        return row * len(self.columns.starts) + np.array(columns.patches, np.int64)

    def locations(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        rows, columns = np.divmod(numbers, len(self.columns.starts))
        return np.stack([self.rows.starts[rows], self.columns.starts[columns]], axis=-1)

    def cut(self, row: int, columns: Columns, out: NDArray[Any]) -> NDArray[Any]:
        """Write a run's patches at the start of `out`, and return their sums if those matter."""
        count, spans = len(columns.patches), columns.spans
        sources = self.rows.sources(row)
        padded = columns.padded or CONSTANT in sources
        padding = self._pad(sources, columns, out) if padded else 0
        height, width = self.level.tile_shape
        # Each thread takes from its own end, so that two seldom fault on the same fresh page.
        waiting = deque((y, x) for x in columns.tiles for y in self._tile_rows[row])

        def work(from_left: bool) -> NDArray[Any]:
            sums = np.zeros(count, self._sum_type)
            take = waiting.popleft if from_left else waiting.pop
            while True:
                try:
                    y, x = take()
                except IndexError:
                    return sums
                tile = self._tile(y, x, row, columns)
                scatter(tile, y * height, x * width, sources, spans, out, sums, self._summed)

        helpers = min(self._helpers, len(waiting) - 1)
        others = [self._pool.submit(work, helper % 2 == 1) for helper in range(helpers)]
        try:
            sums = work(True)
        finally:
            waiting.clear()
            wait(others)
        return sum((other.result() for other in others), sums + padding)

    def _pad(self, rows: NDArray[np.int64], columns: Columns, out: NDArray[Any]) -> Any:
        """Fill the patches that tiles will not cover, and return the sums of their padding."""
        widths = np.bincount(columns.spans[:, 0], columns.spans[:, 3], len(columns.patches))
        copied = widths.astype(np.int64) * np.count_nonzero(rows != CONSTANT) * self.level.channels
        left = math.prod(self.patch_shape) - copied
        out[np.flatnonzero(left)] = self.fill
        return np.where(left, left * self._sum_type(self.fill), 0)

    def _tile(self, y: int, x: int, row: int, columns: Columns) -> NDArray[Any]:
        tile = self._kept.pop((y, x), None)
        if tile is None:
            tile = self.level.tile(y, x)
        room = 0.0
        if self._last_patch[x] > columns.patches[-1]:
            room = KEPT_BYTES
        elif self._last_row[y] > row:
            room = KEPT_BYTES * KEPT_FOR_LATER_ROWS
        with self._lock:
            if (len(self._kept) + 1) * self.level.tile_bytes <= room:
                self._kept[y, x] = tile
        return tile


def _tiles(sources: NDArray[np.int64], tile_size: int) -> list[int]:
    tiles: list[int] = np.unique(sources[sources != CONSTANT] // tile_size).tolist()
    return tiles


def _fill_value(value: float, dtype: np.dtype[Any]) -> Any:
    if dtype.kind != "f" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise ValueError(f"constant_values={value} does not fit the slide's {dtype} pixels")
    return dtype.type(value)
