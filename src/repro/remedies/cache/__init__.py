"""A MONAI data set that caches on disk and reads only what a crop needs."""

from .dataset import MappedCacheDataset

__all__ = ["MappedCacheDataset"]
