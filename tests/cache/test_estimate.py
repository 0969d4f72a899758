"""Each prediction is within 10% of the cache that is then built."""

import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset, PersistentDataset, SmartCacheDataset

from repro.errors import InputError
from repro.estimate.cache import CacheEstimate, ItemSize, estimate_cache
from repro.inputs.synthetic_volumes import ct_pair
from repro.remedies import MappedCacheDataset

from .helpers import KEYS, load

SPACING = mt.Spacingd(KEYS, (1.5, 1.5, 2), mode=("bilinear", "nearest"))
PIPELINES = {
    "load": [load()],
    "stored types": [load(dtype=None)],
    "window": [load(), mt.ScaleIntensityRanged("image", -200, 250, 0, 1), mt.RandFlipd(KEYS)],
    "spacing": [load(), mt.Orientationd(KEYS, "SPL", labels=None), SPACING],
    "resize": [load(), mt.Resized(KEYS, (32, 32, 32), mode="nearest")],
    "centre crop": [load(), mt.CenterSpatialCropd(KEYS, 32)],
    "copy and pad": [
        load(),
        mt.CopyItemsd("image", names="raw"),
        mt.SpatialPadd([*KEYS, "raw"], 70),
    ],
    "one-hot": [load(), mt.AsDiscreted("label", to_onehot=3), mt.CastToTyped("image", torch.half)],
    "body": [load(), mt.CropForegroundd(KEYS, "image", lambda x: x > -500), SPACING],
}


@pytest.fixture(scope="module")
def scans():
    return [
        ct_pair((64, 64, 90), 0, spacing=(0.6, 0.6, 0.7), suffix=".nii"),
        ct_pair((64, 64, 20), 1, spacing=(1, 1, 5), suffix=".nii", label_dtype="int32"),
        ct_pair((64, 64, 40), 2, spacing=(0.8, 0.8, 2.5), suffix=".nii"),
    ]


def held_bytes(cached):
    arrays = [a for item in cached for a in item.values() if isinstance(a, torch.Tensor)]
    return sum(array.untyped_storage().nbytes() for array in arrays)


def assert_predicted(data, steps, folder):
    estimate = estimate_cache(data, steps)
    cached = CacheDataset(data, steps, progress=False)._cache
    assert estimate.memory_bytes() == pytest.approx(held_bytes(cached), rel=0.1)
    assert estimate.memory_bytes(0.5) == pytest.approx(
        held_bytes(cached[: len(data) // 2]), rel=0.1
    )
    on_disk = {
        PersistentDataset: estimate.persistent_bytes,
        MappedCacheDataset: estimate.mapped_bytes,
    }
    for kind, predicted in on_disk.items():
        list(kind(data, steps, folder / kind.__name__))
        built = sum(path.stat().st_size for path in (folder / kind.__name__).iterdir())
        assert predicted == pytest.approx(built, rel=0.1), kind
    return estimate


@pytest.mark.parametrize("name", PIPELINES)
def test_predictions(name, scans, tmp_path):
    estimate = assert_predicted(scans, PIPELINES[name], tmp_path)
    assert estimate.extrapolated == (("CropForegroundd",) if name == "body" else ())


def test_real_scans(samples, tmp_path):
    names = ["totalseg/example_ct_sm.nii.gz", "sct/t2.nii.gz", "pyradiomics/brain1_image.nrrd"]
    data = [{"image": samples / "volumes" / name} for name in [*names, "torchio_dicom"]]
    assert_predicted(data, [load("image"), mt.Spacingd("image", (3.1, 3.1, 3.1))], tmp_path)


def test_only_one_item_is_loaded(scans, loads):
    estimate = estimate_cache(scans, load())
    assert loads == list(scans[2].values())
    assert estimate.file_bytes == sum(
        path.stat().st_size for scan in scans for path in scan.values()
    )


def test_smart_cache_counts_its_replacements(scans):
    data = [scans[2]] * 8
    smart = SmartCacheDataset(data, load(), replace_rate=0.25, cache_rate=0.5, progress=False)
    smart._compute_replacements()
    held = held_bytes([*smart._cache, *smart._replacements])
    assert estimate_cache(data, load()).smart_bytes(0.5, 0.25) == held


def test_which_cache_fits(tmp_path):
    estimate = CacheEstimate((ItemSize(10, 30, 80, 80, 30),)).scaled_to([100] * 10)
    options = estimate.options(tmp_path / "new" / "cache", num_workers=2, room_bytes=7000)
    assert [(option.name, option.fits) for option in options] == [
        ("CacheDataset", False),
        ("CacheDataset(cache_rate=0.3)", True),
        ("PersistentDataset", True),
        ("MappedCacheDataset", True),
    ]
    assert not any(option.fits for option in estimate.scaled_to([10**18]).options(tmp_path))


def test_a_pipeline_that_caches_no_volume_is_refused(scans):
    with pytest.raises(InputError, match="LoadImaged"):
        estimate_cache(scans, [mt.RandFlipd(KEYS), load()])
