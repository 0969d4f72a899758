import os

import numpy as np
import pytest
import tifffile

from repro.remedies import LoadGridPatchd, grid_patches, iter_grid_patches
from repro.remedies.slides import level

from .support import noise


@pytest.fixture(params=[None, 1], ids=["pages", "subifds"])
def pyramid(request, tmp_path):
    with tifffile.TiffWriter(tmp_path / "slide.tif") as writer:
        layout = {"tile": (64, 64), "compression": "jpeg", "metadata": None}
        writer.write(noise((256, 256, 3)), subifds=request.param, **layout)
        writer.write(noise((128, 128, 3)), subfiletype=1, **layout)
    return tmp_path / "slide.tif"


def test_a_file_cut_anywhere_is_refused(pyramid):
    assert len(grid_patches(pyramid, 64)) == 16
    for size in np.linspace(pyramid.stat().st_size - 1, 0, 150).astype(int):
        os.truncate(pyramid, size)
        with pytest.raises(ValueError, match="truncated"):
            grid_patches(pyramid, 64)


@pytest.mark.parametrize("share", [0.001, 0.3, 0.6, 0.95])
def test_truncated_real_slides_are_refused(samples, tmp_path, share):
    for path in (samples / "slides").iterdir():
        data = path.read_bytes()
        (tmp_path / path.name).write_bytes(data[: int(share * len(data))])
        with pytest.raises(ValueError, match="truncated"):
            grid_patches(tmp_path / path.name, 256)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_blanked_tile_is_refused(pyramid, threads, kept):
    with tifffile.TiffFile(pyramid) as tiff:
        start, size = tiff.pages[0].dataoffsets[7], tiff.pages[0].databytecounts[7]
    with pyramid.open("r+b") as file:
        file.seek(start + int(kept * size))
        file.write(bytes(size - int(kept * size)))
    with pytest.raises(ValueError, match=r"cannot decode tile \(1, 3\)"):
        grid_patches(pyramid, 64, threads=threads)


def test_a_file_with_no_tiles_listed_is_refused(pyramid):
    with tifffile.TiffFile(pyramid, mode="r+b") as tiff:
        tiff.pages[0].tags["TileByteCounts"].overwrite([0] * 16)
    with pytest.raises(ValueError, match="truncated"):
        grid_patches(pyramid, 64)


def test_unsupported_files(tmp_path, pyramid, monkeypatch):
    (tmp_path / "slide.mrxs").write_text("not a TIFF file")
    tifffile.imwrite(tmp_path / "stack.tif", noise((5, 32, 32)))
    tifffile.imwrite(tmp_path / "strip.tif", noise((200, 200)), compression="zlib")
    with tifffile.TiffFile(pyramid, mode="r+b") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(34661)
    monkeypatch.setattr(level, "MAX_TILE_BYTES", 20_000)
    for name in ("slide.mrxs", "stack.tif", "strip.tif", pyramid.name):
        with pytest.raises(ValueError, match=f"{name}.*unsupported"):
            grid_patches(tmp_path / name, 16)
    with pytest.raises(FileNotFoundError):
        grid_patches(tmp_path / "absent.svs", 16)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("patch_size", (16,)),
        ("patch_size", -4),
        ("patch_size", 2.5),
        ("offset", (0.5, 0)),
        ("overlap", 8),
        ("num_patches", -1),
        ("sort_fn", "random"),
        ("threshold", "high"),
        ("pad_mode", "median"),
        ("constant_values", (1, 2)),
        ("threads", -1),
    ],
)
def test_bad_options_are_refused_at_once(name, value):
    for make in (iter_grid_patches, LoadGridPatchd):
        with pytest.raises(ValueError, match=f"^{name}="):
            make("never opened", **{"patch_size": 16, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("level", 1), ("level", -1), ("offset", 70), ("offset", -1), ("overlap", 0.999),
     ("constant_values", 256)],
)  # fmt: skip
def test_options_that_do_not_suit_the_slide(small_slide, name, value):
    with pytest.raises(ValueError, match=f"^{name}="):
        grid_patches(small_slide, 16, **{name: value})


def test_the_transform_wants_a_path():
    with pytest.raises(TypeError, match="remove LoadImaged"):
        LoadGridPatchd("image", 16)({"image": np.zeros((3, 32, 32))})
