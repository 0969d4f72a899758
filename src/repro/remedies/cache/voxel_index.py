"""The n-th foreground or background voxel of a label, found without scanning the label.

MONAI lists every voxel's position, 8 bytes each, and picks one at random. A running count for
each block of voxels leads to the same one: find the block, then let MONAI list only that block.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from monai.transforms.utils import map_binary_to_indices

from .codec import Array, Stored

BLOCK_VOXELS = 1 << 15
FOREGROUND, BACKGROUND = 0, 1


class Blocks:
    """A label, and perhaps the image that bounds its background, in runs of voxels."""

    def __init__(self, label: Stored, image: Stored | None, threshold: float) -> None:
        self._label = _flattened(label)
        self._image = image and _flattened(image)
        self._threshold = threshold

    def positions(self, block: int) -> Any:
        """The foreground's and the background's positions within the block."""
        where = np.s_[:, block * BLOCK_VOXELS : (block + 1) * BLOCK_VOXELS]
        image = self._image and self._image.read(where)
        return map_binary_to_indices(self._label.read(where), image, self._threshold)

    def running_counts(self) -> Array:
        """For foreground and background, how many voxels precede each block, then the total."""
        blocks = range(-(-self._label.raw.shape[1] // BLOCK_VOXELS))
        counts = [[0, 0], *([len(found) for found in self.positions(block)] for block in blocks)]
        return np.cumsum(counts, axis=0).T


@dataclass
class Positions:
    """Stands in for one of MONAI's lists, of which it only asks the length and single items."""

    blocks: Blocks
    running_counts: Array
    side: int

    def __len__(self) -> int:
        return int(self.running_counts[self.side, -1])

    def __getitem__(self, rank: int) -> int:
        before = self.running_counts[self.side]
        block = int(np.searchsorted(before, rank, side="right")) - 1
        within = self.blocks.positions(block)[self.side][rank - int(before[block])]
        return block * BLOCK_VOXELS + int(within)


def _flattened(volume: Stored) -> Stored:
    return replace(volume, raw=volume.raw.reshape(len(volume.raw), -1))
