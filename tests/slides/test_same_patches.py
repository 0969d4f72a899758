"""The remedy against MONAI's GridPatch on the level decoded whole."""

from unittest.mock import patch

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import DataLoader, Dataset
from monai.transforms import Compose, GridPatch

from repro.remedies import LoadGridPatchd, grid_patches, iter_grid_patches
from repro.remedies.slides import cutter, patches
from repro.remedies.slides.options import PAD_MODES

from .support import assert_same_as_gridpatch, noise


@st.composite
def options(draw):
    size = draw(st.tuples(st.integers(5, 50), st.integers(5, 70)))
    pad_mode = draw(st.none() | st.sampled_from(list(PAD_MODES)))
    chosen = {
        "pad_mode": pad_mode,
        "offset": tuple(draw(st.integers(-side if pad_mode else 0, 20)) for side in size),
        "overlap": draw(st.sampled_from([0.0, 0.25, 0.5, -0.5, (0.0, 0.3, 0.6)])),
        "num_patches": draw(st.none() | st.integers(1, 40)),
        "sort_fn": draw(st.sampled_from([None, "min", "MAX"])),
        "threshold": draw(st.none() | st.floats(100, 135).map(lambda v: v * 3 * np.prod(size))),
    }
    if pad_mode in (None, "constant"):
        chosen["constant_values"] = draw(st.sampled_from([0, 255]))
    return size, chosen


@settings(max_examples=300)
@given(options(), st.integers(1, 3), st.sampled_from([1, 8000, 2**24]))
def test_any_options_under_any_memory_budget(small_slide, drawn, threads, budget):
    size, chosen = drawn
    with (
        patch.multiple(cutter, RUN_BYTES=budget, KEPT_BYTES=budget),
        patch.object(patches, "SORTED_BYTES", budget),
    ):
        assert_same_as_gridpatch(small_slide, size, threads=threads, **chosen)


@pytest.mark.parametrize("sort_fn", ["min", "max"])
def test_sorting_matches_unmodified_gridpatch(small_slide, sort_fn):
    assert_same_as_gridpatch(small_slide, (24, 24), GridPatch, sort_fn=sort_fn, num_patches=7)


@pytest.mark.parametrize("size", [(0, 20), (20, None), (500, 500), (500, 30), (75, 109)])
@pytest.mark.parametrize("pad_mode", [None, "constant", "edge"])
def test_whole_axes_and_oversized_patches(small_slide, size, pad_mode):
    assert_same_as_gridpatch(small_slide, size, pad_mode=pad_mode, overlap=0.5)


def test_threshold_is_strict_and_zero_counts(small_slide):
    sums = grid_patches(small_slide, 16).numpy().sum((1, 2, 3))
    assert len(grid_patches(small_slide, 16, threshold=sums.min())) == 0
    assert len(grid_patches(small_slide, 16, threshold=sums.min() + 1)) == 1
    assert assert_same_as_gridpatch(small_slide, (16, 16), threshold=0).shape == (0, 3, 16, 16)


@pytest.mark.parametrize("sort_fn", ["min", "max"])
def test_ties_keep_row_major_order(tmp_path, sort_fn):
    tifffile.imwrite(tmp_path / "flat.tif", np.full((64, 48), 9, np.uint8), tile=(16, 16))
    bag = grid_patches(tmp_path / "flat.tif", 16, num_patches=4, sort_fn=sort_fn)
    assert bag.meta["location"].T.tolist() == [[0, 0], [0, 16], [0, 32], [16, 0]]


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((70, 90, 3), "u1", {"tile": (32, 32), "compression": "jpeg"}),
        ((70, 90, 3), "u1", {"rowsperstrip": 16, "compression": "jpeg"}),
        ((70, 90, 3), "u1", {"rowsperstrip": 1, "compression": "lzw", "predictor": True}),
        ((900, 700, 3), "u1", {}),
        ((3, 900, 700), "u2", {"photometric": "rgb", "planarconfig": "separate", "byteorder": ">"}),
        ((3, 70, 90), "u1", {"photometric": "rgb", "planarconfig": "separate", "tile": (16, 48)}),
        ((70, 90, 4), "u1", {"tile": (32, 32), "photometric": "rgb"}),
        ((5, 70, 90), "u2", {"tile": (32, 32), "ome": True, "metadata": {"axes": "CYX"}}),
        ((70, 90), "i2", {"tile": (32, 32), "byteorder": ">", "compression": "zstd"}),
        ((70, 90), "f4", {"tile": (32, 32), "bigtiff": True}),
    ],
)
def test_tiff_layouts(tmp_path, shape, dtype, layout):
    tifffile.imwrite(tmp_path / "slide.tif", noise(shape, dtype), **layout)
    assert_same_as_gridpatch(tmp_path / "slide.tif", (30, 40), offset=(3, 1))
    assert_same_as_gridpatch(tmp_path / "slide.tif", (30, 40), num_patches=3, sort_fn="max")


def test_levels_in_subifds(tmp_path):
    with tifffile.TiffWriter(tmp_path / "slide.ome.tif") as writer:
        writer.write(noise((128, 128, 3)), tile=(32, 32), subifds=1)
        writer.write(noise((64, 64, 3), seed=1), tile=(32, 32), subfiletype=1)
    assert len(assert_same_as_gridpatch(tmp_path / "slide.ome.tif", (20, 20), level=1)) == 9


def test_every_real_slide_at_every_level(samples):
    paths = sorted((samples / "slides").iterdir())
    assert paths
    for path in paths:
        with tifffile.TiffFile(path) as tiff:
            levels = len(tiff.series[0].levels)
        for level in range(levels):
            assert_same_as_gridpatch(path, (256, 256), level=level, pad_mode="constant")
        with pytest.raises(ValueError, match=f"levels 0 to {levels - 1}"):  # not the thumbnail
            grid_patches(path, 256, level=levels)


def test_streamed_patches_own_their_memory(small_slide):
    first, _ = next(iter_grid_patches(small_slide, 16))
    assert first.untyped_storage().nbytes() == first.nbytes


def test_transform_in_workers(small_slide):
    load = LoadGridPatchd(["image", "absent"], 16, num_patches=5, allow_missing_keys=True)
    items = [{"image": small_slide, "label": 1}] * 2
    (batch,) = DataLoader(Dataset(items, Compose([load])), batch_size=2, num_workers=1)
    expected = grid_patches(small_slide, 16, num_patches=5)
    assert torch.equal(batch["image"].as_tensor()[1], expected.as_tensor())
    assert batch["image"].meta["location"][1].tolist() == expected.meta["location"].tolist()
    assert batch["label"].tolist() == [1, 1] and items[0]["image"] == small_slide
