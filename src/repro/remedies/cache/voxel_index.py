"""The n-th foreground or background voxel of a label, found without scanning the label.

MONAI lists every voxel's position, 8 bytes each, and picks one at random. A running count for
each block of rows leads to the same one: find the block, then let MONAI list only that block.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.transforms.utils import map_binary_to_indices

from .codec import Stored
from .tiles import ROWS, Array

FOREGROUND, BACKGROUND = 0, 1


class Blocks:
    """A label, and perhaps the image that bounds its background, as a few rows of each plane."""

    def __init__(self, label: Stored, image: Stored | None, threshold: float) -> None:
        self._label, self._image, self._threshold = label, image, threshold
        _, *self._planes, self._height, self._width = label.shape
        self._tops = range(0, self._height, ROWS)

    def counts(self) -> Array:
        """The foreground's and the background's voxels in each block."""
        planes = math.prod(self._planes)
        counts = np.empty((2, planes, len(self._tops)), np.int64)
        for number, top in enumerate(self._tops):
            block_voxels = min(ROWS, self._height - top) * self._width
            found = self._listed([slice(0, size) for size in self._planes], top)
            for side, positions in enumerate(found):
                edges = np.searchsorted(positions, np.arange(planes + 1) * block_voxels)
                counts[side, :, number] = np.diff(edges)
        return counts.reshape(2, -1)

    def position(self, side: int, block: int, rank: int) -> int:
        """Where in the flattened label the block's n-th voxel of that side is."""
        plane, number = divmod(block, len(self._tops))
        place = np.unravel_index(plane, self._planes)
        top = self._tops[number]
        within = self._listed([slice(int(at), int(at) + 1) for at in place], top)[side][rank]
        return (plane * self._height + top) * self._width + int(within)

    def _listed(self, planes: list[slice], top: int) -> list[Array]:
        box = (*planes, slice(top, min(top + ROWS, self._height)), slice(0, self._width))

        def read(volume: Stored) -> Any:
            return volume.read((slice(0, volume.shape[0]), *box))

        image = read(self._image) if self._image else None
        return [*map(np.asarray, map_binary_to_indices(read(self._label), image, self._threshold))]


class Positions:
    """Stands in for one of MONAI's lists, of which it only asks the length and single items."""

    def __init__(self, blocks: Blocks, counts: Array, side: int) -> None:
        self._blocks, self._side = blocks, side
        self._ends = np.cumsum(counts[side])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, rank: int) -> int:
        block = int(np.searchsorted(self._ends, rank, side="right"))
        before = int(self._ends[block - 1]) if block else 0
        return self._blocks.position(self._side, block, rank - before)


@dataclass
class ListedPositions:
    """A list that the pipeline made itself, with FgBgToIndicesd, read one item at a time."""

    stored: Stored

    def __len__(self) -> int:
        return self.stored.shape[0]

    def __getitem__(self, rank: int) -> int:
        return int(self.stored.read((slice(rank, rank + 1),))[0])
