"""MONAI's GridPatch for whole slides, read tile by tile instead of all at once."""

from .patches import grid_patches, iter_grid_patches
from .transform import LoadGridPatchd

__all__ = ["LoadGridPatchd", "grid_patches", "iter_grid_patches"]
