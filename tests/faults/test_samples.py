"""Every real image, renamed as a hospital's export would be, through the notebooks' readers."""

import shutil

import numpy as np
import pytest

from repro.errors import InputError
from repro.inputs.slides import find_slides
from repro.inputs.volumes import find_volumes, read_header


def exported(source, here):
    target = here / "Ren\xe9e M\xfcller (2)" / f"SCAN {source.name.upper()}"
    target.parent.mkdir(exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    (target.parent / "Thumbs.db").write_text("stray")
    return target


@pytest.mark.slow
def test_every_volume_is_found_and_both_libraries_read_it(samples, here):
    import torchio as tio
    from monai.transforms import LoadImage

    folder = samples / "volumes"
    sources = [*(p for p in folder.glob("*/*") if p.suffix != ".dcm"), folder / "torchio_dicom"]
    copies = [exported(source, here) for source in sources]
    assert {item["image"] for item in find_volumes(str(copies[0].parent))} == set(copies)
    for path in copies:
        voxels = read_header(path).voxels
        assert np.size(tio.ScalarImage(path).numpy()) == voxels, path.name
        assert LoadImage()(str(path)).numel() == voxels, path.name


def test_every_slide_is_found_and_the_mask_among_them_is_named(samples, here):
    copies = [exported(source, here) for source in (samples / "slides").iterdir()]
    with pytest.raises(InputError, match=r"NO_DZI\.TIF has 1 channel"):
        find_slides(str(copies[0].parent))
    (mask := copies[0].with_name("SCAN NO_DZI.TIF")).unlink()
    assert set(find_slides(str(mask.parent))) == set(copies) - {mask}
