"""Synthetic slides, and finding a user's own."""

import subprocess
import sys

import numpy as np
import openslide
import pytest
import tifffile

from repro.errors import InputError
from repro.inputs.slides import describe_slides, find_slides, shapes_like, summary
from repro.inputs.synthetic_slides import disk_bytes, synthetic_slide

from .support import noise

SHAPE = (4100, 4500)


def test_it_is_a_tiled_jpeg_pyramid_of_real_density():
    path = synthetic_slide(SHAPE)
    with tifffile.TiffFile(path) as tiff:
        assert all(page.is_tiled and page.compression.name == "JPEG" for page in tiff.pages)
    with openslide.OpenSlide(path) as slide:
        assert slide.level_dimensions == ((4500, 4100), (1125, 1025), (281, 256))
    assert 0.9 < 8 * path.stat().st_size / np.prod(SHAPE) < 1.5
    assert path.stat().st_size < disk_bytes([SHAPE])


def test_levels_show_the_same_tissue_on_glass():
    full, quarter = (tifffile.imread(synthetic_slide(SHAPE), level=level) for level in (0, 1))
    assert np.abs(full[..., 1].reshape(1025, 4, 1125, 4).mean((1, 3)) - quarter[..., 1]).mean() < 4
    stained = np.ptp(quarter, axis=-1) > 20
    assert 0.3 < stained.mean() < 0.45
    red, green, blue = quarter[stained].mean(axis=0)
    assert green < min(red, blue) and quarter[~stained].mean() > 235


def test_seeded_and_reused(tmp_path, monkeypatch):
    first = synthetic_slide((300, 100))
    written = first.stat().st_mtime_ns
    assert synthetic_slide([300, 100]).stat().st_mtime_ns == written
    assert synthetic_slide((300, 100), seed=1).read_bytes() != first.read_bytes()
    monkeypatch.setenv("REPRO_DATA", str(tmp_path))
    again = synthetic_slide((300, 100))
    assert again != first and again.read_bytes() == first.read_bytes()


@pytest.mark.parametrize("shape", [512, (0, 5), (1, 2, 3), (2.5, 4)])
def test_bad_shapes(shape):
    with pytest.raises(InputError, match="shape="):
        synthetic_slide(shape)


def test_own_slides_are_found_described_and_imitated(tmp_path):
    for name in ("b10.tif", "b2.TIFF"):
        tifffile.imwrite(tmp_path / name, noise((40, 50, 3)))
    (tmp_path / "notes.txt").touch()
    paths = find_slides(str(tmp_path))
    assert [path.name for path in paths] == ["b2.TIFF", "b10.tif"]
    assert describe_slides(paths) == "40x50:2"
    assert summary([(40, 50), (1000, 9)]) == "2 slides of up to 1,000×9 pixels"
    assert shapes_like("40x50:2") == [(40, 50)] * 2
    with pytest.raises(InputError, match="like"):
        shapes_like("40x50")


def test_masks_and_broken_slides_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "mask.tif", noise((40, 50)))
    with pytest.raises(InputError, match="1 channel"):
        find_slides(str(tmp_path))
    (tmp_path / "cut.svs").write_bytes((tmp_path / "mask.tif").read_bytes()[:900])
    with pytest.raises(InputError, match="truncated"):
        find_slides(str(tmp_path / "*.svs"))


def test_real_slides_are_found(samples):
    assert describe_slides(find_slides(f"{samples}/slides/*.svs")) == "2967x2220:1,3567x4443:1"


def test_checking_slides_does_not_import_torch():
    code = "import sys, repro.inputs.slides; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
