"""MappedCacheDataset gives CacheDataset's samples, bit for bit, and reads no more than it needs."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader, PersistentDataset, set_track_meta
from monai.transforms.utils import map_binary_to_indices

from repro.remedies import MappedCacheDataset
from repro.remedies.cache import voxel_index
from repro.remedies.cache.entry import open_entry, write_entry

from .helpers import KEYS, assert_matches_cache_dataset, assert_same, files, load, write_pair

pytestmark = pytest.mark.filterwarnings("error:.*(be cached|Caching stops|Nothing is cached)")

WINDOW = mt.ScaleIntensityRanged("image", -200, 250, 0, 1, clip=True)
SPACING = mt.Spacingd(KEYS, (2, 2, 2.5), mode=("bilinear", "nearest"))
CROP = mt.RandSpatialCropd(KEYS, (16, 12, 10))
FLIP = mt.RandFlipd(KEYS, 0.5, 0)


def by_label(keys=KEYS, **options):
    return mt.RandCropByPosNegLabeld(keys, "label", (20, 20, 20), num_samples=4, **options)


def add_in_place(image):
    return image.add_(1)


PIPELINES = {
    "deterministic": [load(), WINDOW],
    "whole volumes": [load(), FLIP, CROP],
    "crop": [load(), WINDOW, CROP],
    "crop of any size": [load(), mt.RandSpatialCropd(KEYS, (5, -1, 99), random_center=False), FLIP],
    "random size": [load(), mt.RandSpatialCropd(KEYS, 8, random_size=True)],
    "samples": [load(), mt.RandSpatialCropSamplesd(KEYS, 12, 3), FLIP],
    "by label": [load(), mt.Orientationd(KEYS, "RAS"), SPACING, by_label(allow_smaller=True), FLIP],
    "by label and image": [load(), WINDOW, by_label(image_key="image", image_threshold=0.3)],
    "label not cropped": [load(), by_label("image")],
    "one-hot label": [load(), mt.AsDiscreted("label", to_onehot=2), by_label(pos=3)],
    "given indices": [
        load(),
        mt.FgBgToIndicesd("label"),
        by_label(fg_indices_key="label_fg_indices", bg_indices_key="label_bg_indices"),
    ],
    "half the indices": [
        load(),
        mt.FgBgToIndicesd("label"),
        by_label(fg_indices_key="label_fg_indices"),
    ],
    "in place on overlaps": [
        load(),
        by_label(),
        mt.NormalizeIntensityd("image", channel_wise=True),
    ],
    "sum over a crop": [load(), WINDOW, CROP, mt.NormalizeIntensityd("image")],
    "arrays": [load(), mt.ToNumpyd(KEYS), by_label(), FLIP],
    "stored types": [load(dtype=None, image_only=False), CROP],
    "bfloat16": [load(), mt.CastToTyped("image", torch.bfloat16), CROP, FLIP],
    "missing key": [load(), mt.RandSpatialCropd([*KEYS, "mask"], 8, allow_missing_keys=True)],
    "list cached": [load(), mt.SplitDimd("image", dim=1, keepdim=True, list_output=True), FLIP],
    "foreground": [load(), mt.CropForegroundd(KEYS, "label"), mt.SpatialPadd(KEYS, 48), CROP],
    "function": [load(), lambda item: {**item, "image": item["image"].mul_(2)}, CROP],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_same_samples(name, items, cache_dir):
    assert_matches_cache_dataset(items[:1], PIPELINES[name], cache_dir)
    assert files(cache_dir)


def test_lazy_pipeline(items, cache_dir):
    steps = [load(), SPACING, CROP, mt.RandRotated(KEYS, 0.3, prob=1)]
    assert_matches_cache_dataset(items, steps, cache_dir, lazy=True)


def test_stopping_early_leaves_lazy_steps_fused(items, cache_dir):
    rotate = mt.Rotated(KEYS, (0.2, 0, 0))
    rotate.note = lambda: globals()
    with pytest.warns(UserWarning, match="stops before Rotated"):
        mapped = assert_matches_cache_dataset(
            items, [load(), SPACING, rotate, CROP], cache_dir, lazy=True
        )
    assert mapped.cached_transforms == 2


def test_without_metadata(items, cache_dir):
    set_track_meta(False)
    try:
        assert_matches_cache_dataset(items, [load(), by_label(), FLIP], cache_dir)
    finally:
        set_track_meta(True)


def test_items_that_are_not_dictionaries(items, cache_dir):
    steps = [mt.LoadImage(ensure_channel_first=True), mt.RandSpatialCrop(8)]
    assert_matches_cache_dataset([Path(item["image"]) for item in items], steps, cache_dir)


def test_other_values_in_an_item(items, cache_dir):
    extra = {"id": 7, "age": np.float32(3), "tags": ("a", None), 3: b"x", "w": np.arange(999.0)}
    assert_matches_cache_dataset([{**items[0], **extra}], [load(), by_label()], cache_dir)


@pytest.mark.parametrize(
    "name",
    [
        "nibabel/anatomical.nii",
        "nibabel/functional.nii",
        "nibabel/example_nifti2.nii.gz",
        "nibabel/resampled_anat_moved.nii",
        "niivue/CT_pitch.nii.gz",
        "pyradiomics/brain1_image.nrrd",
        "torchio_dicom",
    ],
)
def test_real_images(name, samples, cache_dir):
    steps = [load("image"), mt.RandSpatialCropd("image", 8)]
    assert_matches_cache_dataset([{"image": samples / "volumes" / name}], steps, cache_dir)


def test_real_ct_by_label(samples, cache_dir):
    folder = samples / "volumes" / "totalseg"
    item = {"image": folder / "example_ct_sm.nii.gz", "label": folder / "example_seg.nii.gz"}
    assert_matches_cache_dataset([item], PIPELINES["by label and image"], cache_dir)


@pytest.mark.parametrize(
    "workers",
    [
        {},
        {"num_workers": 2},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_seeded_loader_gives_the_same_batches(workers, items, cache_dir):
    def batches(dataset):
        torch.manual_seed(0)
        return [(batch["image"], batch["image"].affine) for batch in DataLoader(dataset, **workers)]

    def steps():
        return [load(), mt.Lambdad("image", add_in_place), by_label(), mt.RandFlipd(KEYS, 0.5)]

    ours = batches(MappedCacheDataset(items, steps(), cache_dir))
    torch.testing.assert_close(ours, batches(CacheDataset(items, steps(), progress=False)))
    assert len(files(cache_dir)) == 4


def test_cached_steps_can_be_inverted(items, cache_dir):
    pipeline = mt.Compose([load(), mt.Orientationd(KEYS, "RAS"), SPACING, CROP])
    restored = pipeline.inverse(MappedCacheDataset(items, pipeline, cache_dir)[0])["image"]
    original = load()(items[0])["image"]
    assert restored.shape == original.shape
    torch.testing.assert_close(restored.affine, original.affine)


@pytest.mark.parametrize("random_part", [[], [FLIP], [CROP], [CROP, FLIP], [by_label()]])
def test_writing_to_a_sample_does_not_reach_the_cache(random_part, items, cache_dir):
    dataset = MappedCacheDataset(items, [load(), WINDOW, *random_part], cache_dir)

    def draw():
        dataset.transform.set_random_state(1)
        sample = dataset[0]
        return (sample[0] if isinstance(sample, list) else sample)["image"]

    image = draw()
    before = image.clone()
    image.zero_()
    image.affine.zero_()
    assert_same(draw(), before)


@pytest.mark.parametrize("crop", [CROP, mt.RandSpatialCropSamplesd(KEYS, 8, 2), by_label()])
def test_only_the_crop_is_read(crop, tmp_path, cache_dir, loads):
    item = write_pair(tmp_path, 0, (128, 128, 128))
    MappedCacheDataset([item], [load(), crop], cache_dir)[0]
    dataset = MappedCacheDataset([item], [load(), crop], cache_dir)
    tracemalloc.start()
    dataset[0]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 128**3 * 4 / 8
    assert len(loads) == 2


def test_the_label_is_scanned_once(tmp_path, cache_dir, monkeypatch):
    item = write_pair(tmp_path, 0, (128, 128, 64))
    MappedCacheDataset([item], [load(), by_label()], cache_dir)[0]
    scanned = []

    def counted(label, *rest):
        scanned.append(label.numel())
        return map_binary_to_indices(label, *rest)

    monkeypatch.setattr(voxel_index, "map_binary_to_indices", counted)
    monkeypatch.delattr("monai.transforms.croppad.array.map_binary_to_indices")
    MappedCacheDataset([item], [load(), by_label()], cache_dir)[0]
    assert scanned == [32 * 64] * 4


SHAPES = st.tuples(
    st.integers(1, 3),
    st.lists(st.integers(1, 4), max_size=2),
    st.integers(1, 70),
    st.integers(1, 140),
).map(lambda parts: (parts[0], *parts[1], *parts[2:]))


def stored(folder, array):
    write_entry(folder / "array", array, [])
    entry = open_entry(folder / "array")
    return entry.decoder.stored(entry.tree)


@given(shape=SHAPES, seed=st.integers(0, 99))
def test_any_box_reads_as_numpy_slices_it(tmp_path_factory, shape, seed):
    rng = np.random.default_rng(seed)
    array = rng.random(shape)
    volume = stored(tmp_path_factory.mktemp("box"), array)
    box = tuple(slice(*sorted(rng.choice(size + 1, 2, False).tolist())) for size in shape)
    np.testing.assert_array_equal(volume.read(box), array[box])
    np.testing.assert_array_equal(volume.read(), array)


@given(shape=SHAPES, density=st.sampled_from([0, 1e-3, 0.5, 1]), seed=st.integers(0, 99))
def test_the_index_finds_the_voxels_that_monai_lists(tmp_path_factory, shape, density, seed):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("index")
    label, image = rng.random(shape) < density, rng.random((1, *shape[1:]))
    blocks = voxel_index.Blocks(stored(folder, label), stored(folder, image), 0.4)
    for side, listed in enumerate(map_binary_to_indices(label, image, 0.4)):
        found = voxel_index.Positions(blocks, blocks.counts(), side)
        assert len(found) == len(listed)
        ranks = [0, len(listed) - 1, *rng.integers(len(listed), size=5)] if len(listed) else []
        assert [found[rank] for rank in ranks] == list(listed[ranks])


@pytest.mark.parametrize("odd", [0.0, -0.0, 0.5, np.nan, np.inf, 256.0, -1.0, 2.0**31, 70_000.0])
def test_narrowing_keeps_every_bit(odd, cache_dir):
    array = np.arange(300_000.0) % 200
    array[-1] = odd
    sample = MappedCacheDataset([{"a": array}], mt.Identityd("a"), cache_dir)[0]
    assert sample["a"].tobytes() == array.tobytes()


@pytest.mark.parametrize("name", ["deterministic", "by label and image", "stored types"])
def test_no_larger_than_persistent_dataset(name, items, tmp_path):
    sizes = []
    for kind in (MappedCacheDataset, PersistentDataset):
        list(kind(items, PIPELINES[name], tmp_path / kind.__name__))
        sizes.append(sum(path.stat().st_size for path in (tmp_path / kind.__name__).iterdir()))
    assert sizes[0] <= sizes[1]


def test_indexing_is_monais(items, cache_dir):
    dataset = MappedCacheDataset(items, load(), cache_dir)
    assert_same(dataset[-1], dataset[1:][0])
    with pytest.raises(IndexError):
        dataset[2]


@pytest.mark.parametrize("transform", [mt.OneOf([load(), load()]), [lambda item: load()(item)]])
def test_a_pipeline_with_nothing_to_cache_says_so(transform, items, cache_dir):
    with pytest.warns(UserWarning, match="Nothing is cached"):
        dataset = MappedCacheDataset(items, transform, cache_dir)
    assert torch.equal(dataset[0]["image"], load()(items[0])["image"])
    assert not files(cache_dir)


def test_bad_cache_dirs(items):
    with pytest.raises(TypeError, match="cache_dir is None"):
        MappedCacheDataset(items, load(), None)
    with pytest.raises(NotADirectoryError, match="is a file"):
        MappedCacheDataset(items, load(), items[0]["image"])
