import numpy as np
import tifffile
import torch
from monai.transforms import GridPatch

from repro.remedies import grid_patches, iter_grid_patches


def noise(shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def whole_level(path, level=0):
    """The level as tifffile decodes it, channels first."""
    with tifffile.TiffFile(path) as tiff:
        series = tiff.series[0].levels[level]
        pixels = series.asarray()
    if series.axes == "YX":
        return pixels[None]
    return np.moveaxis(pixels, -1, 0) if series.axes == "YXS" else pixels


class StableGridPatch(GridPatch):
    """GridPatch with ties in row-major order, which its own sort leaves to chance."""

    def filter_count(self, patches, locations):
        if self.sort_fn:
            sums = patches.sum((1, 2, 3), dtype=np.float64)
            order = np.argsort(sums if self.sort_fn == "min" else -sums, kind="stable")
            patches, locations = patches[order], locations[order]
        return patches[: self.num_patches], locations[: self.num_patches]


def assert_same_as_gridpatch(path, size, reference=StableGridPatch, level=0, threads=2, **options):
    expected = reference(size, **options)(whole_level(path, level))
    bag = grid_patches(path, size, level=level, threads=threads, **options)
    assert bag.dtype == expected.dtype and bag.is_batch and bag.is_contiguous()
    np.testing.assert_array_equal(bag.numpy(), expected.numpy(), strict=True)
    assert bag.meta.keys() == expected.meta.keys()
    for key, value in expected.meta.items():
        np.testing.assert_array_equal(bag.meta[key], value, err_msg=key)

    stream = list(iter_grid_patches(path, size, level=level, threads=threads, **options))
    assert [list(corner) for _, corner in stream] == bag.meta["location"].T.tolist()
    assert all(map(torch.equal, (patch for patch, _ in stream), bag.as_tensor()))
    return bag
