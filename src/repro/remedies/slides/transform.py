"""The MONAI dictionary transform."""

import os
from collections.abc import Hashable, Mapping
from typing import Any, Unpack

from monai.config import KeysCollection
from monai.transforms import MapTransform, MultiSampleTrait

from .options import Keywords, PatchSize, checked
from .patches import grid_patches


class LoadGridPatchd(MapTransform, MultiSampleTrait):
    """`LoadImaged` and `GridPatchd` in one: replace each key's path with its bag of patches.

    The options are those of `grid_patches`.
    """

    def __init__(
        self,
        keys: KeysCollection,
        patch_size: PatchSize,
        *,
        allow_missing_keys: bool = False,
        **options: Unpack[Keywords],
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        checked(patch_size, **options)  # here rather than later, in a worker
        self.patch_size, self.options = patch_size, options

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        for key in self.key_iterator(item):
            if not isinstance(item[key], str | os.PathLike):
                raise TypeError(
                    f"{key!r} holds a {type(item[key]).__name__}, not a slide's path. "
                    "LoadGridPatchd reads the file itself: remove LoadImaged from before it."
                )
            item[key] = grid_patches(item[key], self.patch_size, **self.options)
        return item
