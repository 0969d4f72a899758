from copy import deepcopy

import nibabel as nib
import numpy as np
import torch
from monai import transforms as mt
from monai.data import CacheDataset, MetaTensor

from repro.remedies import MappedCacheDataset

KEYS = ["image", "label"]


def write_pair(folder, seed, shape=(44, 40, 42), suffix=".nii"):
    rng = np.random.default_rng(seed)
    affine = np.array([[0, 1.5, 0, 3], [-1, 0, 0, 7], [0, 0, 2, -5], [0, 0, 0, 1]])
    arrays = {
        "image": rng.integers(-1000, 1000, shape, np.int16),
        "label": (rng.random(shape) < 0.02).astype(np.uint8),
    }
    item = {key: str(folder / f"{key}{seed}{suffix}") for key in arrays}
    for key, array in arrays.items():
        nib.save(nib.Nifti1Image(array, affine), item[key])
    return item


def load(keys=KEYS, **options):
    return mt.LoadImaged(keys, ensure_channel_first=True, **options)


def assert_same(ours, theirs):
    """The same types and bits all the way down, apart from transforms' addresses."""
    assert type(ours) is type(theirs) or type(theirs).__module__.startswith("pydicom")
    if isinstance(theirs, MetaTensor):
        assert_same(vars(ours), vars(theirs))
    if isinstance(theirs, torch.Tensor):
        plain = [tensor.as_subclass(torch.Tensor) for tensor in (ours, theirs)]
        torch.testing.assert_close(*plain, rtol=0, atol=0, equal_nan=True)
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        for key in theirs.keys() - ({"id"} if "class" in theirs else set()):
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=isinstance(theirs, np.ndarray))


def assert_matches_cache_dataset(items, steps, cache_dir, *, seed=0, epochs=2, **options):
    ours, theirs = (mt.Compose(deepcopy(steps), **options).set_random_state(seed) for _ in range(2))
    mapped = MappedCacheDataset(items, ours, cache_dir)
    reference = CacheDataset(items, theirs, progress=False)
    for index in list(range(len(items))) * epochs:
        assert_same(mapped[index], reference[index])
    return mapped


def files(folder):
    return sorted(path.name for path in folder.iterdir())
