import gzip

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torchio.data.io import read_image

from repro.remedies.patch_queue import loading


def assert_read_as_by_torchio(path):
    (ours, our_affine), (theirs, their_affine) = loading.read(path), read_image(path)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    np.testing.assert_array_equal(our_affine, their_affine)


@pytest.fixture
def scan(tmp_path):
    voxels = np.random.default_rng(0).integers(0, 999, (9, 8, 7), dtype=np.int16)
    nib.save(nib.Nifti1Image(voxels, np.diag([-2, 1, 3, 1])), tmp_path / "scan.nii.gz")
    return tmp_path / "scan.nii.gz"


def test_a_plain_volume_is_read_without_torchios_reader(scan, monkeypatch):
    monkeypatch.setattr(loading, "read_image", None)
    assert_read_as_by_torchio(scan)


@pytest.mark.filterwarnings("ignore:Error loading image with SimpleITK")
@settings(max_examples=300)
@given(
    shape=st.sampled_from([(4, 3, 2), (5, 2, 3), (3, 4, 1), (1, 1, 3), (3, 4), (3, 2, 2, 2)]),
    dtype=st.sampled_from(["u1", "i1", "i2", "u2", "i4", "u4", "f4", "f8", ">i2", ">f4"]),
    scaling=st.sampled_from([(1, 0), (0, 0), (np.nan, np.nan), (1, -1024), (0, 5), (0.5, 0)]),
    odd_value=st.sampled_from([1, np.nan, -np.inf]),
    codes=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    pixdim_sign=st.sampled_from([1, 1, -1]),
    shear=st.sampled_from([0, 0, 0.3]),
    unit=st.sampled_from(["mm", "meter", "unknown"]),
    seed=st.integers(0, 99),
)
def test_any_header_is_read_as_by_torchio(
    tmp_path_factory, shape, dtype, scaling, odd_value, codes, pixdim_sign, shear, unit, seed
):
    rng = np.random.default_rng(seed)
    voxels = rng.uniform(0, 100, shape).astype(dtype)
    voxels.flat[1] = odd_value if voxels.dtype.kind == "f" else 1
    affine = nib.affines.from_matvec(
        Rotation.random(None, rng).as_matrix() * rng.choice([-2, 0.7, 3], 3), rng.normal(size=3)
    )
    header = nib.Nifti1Header(endianness=">" if dtype[0] == ">" else "<")
    header.set_data_shape(shape), header.set_data_dtype(dtype), header.set_xyzt_units(unit)
    header.set_qform(affine, codes[0])
    affine[0, 1] += shear
    header.set_sform(affine, codes[1])
    header["pixdim"][1] *= pixdim_sign
    header["scl_slope"], header["scl_inter"], header["vox_offset"] = *scaling, 352
    path = tmp_path_factory.getbasetemp() / "any.nii.gz"
    path.write_bytes(gzip.compress(header.binaryblock + bytes(4) + voxels.tobytes("F")))
    assert_read_as_by_torchio(path)


@pytest.mark.filterwarnings("ignore:Error loading image with SimpleITK")
def test_every_real_volume_is_read_as_by_torchio(samples):
    paths = sorted(samples.glob("volumes/**/*.nii.gz"))
    assert len(paths) > 5
    for path in paths:
        assert_read_as_by_torchio(path)


def test_a_file_gzipped_in_pieces_is_read_whole(scan):
    plain = gzip.decompress(scan.read_bytes())
    scan.write_bytes(gzip.compress(plain[:600]) + gzip.compress(plain[600:]))
    assert_read_as_by_torchio(scan)


def test_a_file_that_is_cut_short_is_left_to_torchio(scan, monkeypatch):
    scan.write_bytes(gzip.compress(gzip.decompress(scan.read_bytes())[:-100]))
    monkeypatch.setattr(loading, "read_image", lambda path: "TorchIO's answer")
    assert loading.read(scan) == "TorchIO's answer"


@given(st.permutations(range(4)), st.lists(st.integers(1, 5), min_size=4, max_size=4))
def test_the_quicker_reordering_is_torch_cat(order, shape):
    volume = torch.rand(shape).permute(order)
    assert torch.equal(loading.cat([volume]), volume)
    assert loading.cat([volume]).data_ptr() != volume.data_ptr()
    assert torch.equal(loading.cat([volume, volume]), torch.cat([volume, volume]))
