import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torchio as tio
from hypothesis import given
from hypothesis import strategies as st

from repro.remedies import RandomElasticDeformation
from tests.elastic.common import (
    AFFINES,
    affine,
    assert_same_image,
    assert_same_labels,
    edge_case,
    folding_allowed,
    noise,
    seeded,
)

pytestmark = folding_allowed


def compare(subject, seed=0, fast=True, **options):
    """Hold our result, and the random stream after it, to TorchIO's. Returns both results."""
    with pytest.MonkeyPatch.context() as patch:
        if fast:
            patch.delattr(tio.ElasticDeformation, "apply_bspline_transform")
        ours = seeded(RandomElasticDeformation(**options), subject, seed=seed)
    stream = torch.get_rng_state()
    theirs = seeded(tio.RandomElasticDeformation(**options), subject, seed=seed)
    assert torch.equal(stream, torch.get_rng_state())
    assert ours.keys() == theirs.keys()
    for name, image in theirs.get_images_dict(intensity_only=False).items():
        same = assert_same_image if isinstance(image, tio.ScalarImage) else assert_same_labels
        same(ours[name].data, image.data)
        assert ours[name].data.dtype == image.data.dtype
        assert ours[name].data.is_contiguous() == image.data.is_contiguous()
        np.testing.assert_array_equal(ours[name].affine, image.affine)
    return ours, theirs


@pytest.mark.parametrize("shape", [(20, 24, 17), (30, 30, 1), (1, 24, 17), (20, 1, 17)])
@pytest.mark.parametrize("name", AFFINES)
def test_same_as_torchio(name, shape):
    subject = noise(shape, AFFINES[name], channels=3)
    ours, _ = compare(subject, num_control_points=(7, 6, 8), max_displacement=(3, 2, 1))
    assert not torch.equal(ours.image.data, subject.image.data)


def triples(values):
    return st.tuples(values, values, values)


@given(
    shape=triples(st.integers(2, 20)),
    matrix=st.builds(
        affine,
        triples(st.integers(-180, 180) | st.sampled_from([45, 90, 135])),
        triples(st.sampled_from([-2, -1, 0.7, 1, 3])),
        triples(st.floats(-200, 200)),
        st.sampled_from([0, 0.3]),
    ),
    points=triples(st.integers(5, 9)),
    displacement=triples(st.sampled_from([0, 1, 7.5])),
    locked=st.integers(0, 2),
    seed=st.integers(0, 1000),
)
def test_any_geometry_and_arguments(shape, matrix, points, displacement, locked, seed):
    options = {"num_control_points": points, "max_displacement": displacement}
    compare(noise(shape, matrix), seed, fast=False, locked_borders=locked, **options)


@pytest.mark.parametrize("shape", [(40, 60, 33), (3, 4, 1100), (70, 1100, 1)])
def test_several_blocks(shape):
    compare(noise(shape), num_control_points=4, locked_borders=0, max_displacement=1)


def test_edge_of_an_oblique_image_is_where_itk_puts_it():
    compare(*edge_case())


def test_grid_too_skewed_for_the_fast_path_is_left_to_torchio():
    subject = noise((60, 60, 1), affine((1, 0, 25), (0.3, 0.3, 0.3), (9000, -8000, 7000)))
    ours, theirs = compare(subject, fast=False)
    assert torch.equal(ours.image.data, theirs.image.data)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64", "float64"])
@pytest.mark.parametrize("order", "CF")
def test_types_and_memory_orders(dtype, order):
    voxels = torch.from_numpy((noise(channels=2).image.numpy() * 50).astype(dtype, order=order))
    subject = tio.Subject(image=tio.ScalarImage(tensor=voxels), label=tio.LabelMap(tensor=voxels))
    if dtype == "uint16":  # TorchIO cannot take its minimum.
        ours = seeded(RandomElasticDeformation(), subject.image).data
        assert_same_image(ours, seeded(tio.RandomElasticDeformation(), voxels.int()))
    else:
        compare(subject)


@pytest.mark.filterwarnings("ignore:NaNs found")
def test_nans_spread_as_in_torchio():
    subject = noise()
    subject.image.data[0, ::5, 1::7, 1::3] = torch.nan
    ours, _ = compare(subject)
    assert 0 < ours.image.data.isnan().float().mean() < 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"p": 0},
        {"max_displacement": 0},
        {"include": ["label"]},
        {"exclude": ["label"]},
        {"keep": {"image": "original"}},
        {"parse_input": False},
        {"image_interpolation": "nearest"},
        {"image_interpolation": "bspline"},
        {"image_interpolation": "lanczos", "label_interpolation": "label_gaussian"},
    ],
    ids=str,
)
def test_other_arguments(options):
    ours, theirs = compare(noise((10, 12, 9)), fast=False, **options)
    np.testing.assert_equal(ours.applied_transforms, theirs.applied_transforms)


def test_linear_labels():
    ours = seeded(RandomElasticDeformation(label_interpolation="linear"), noise())
    theirs = seeded(tio.RandomElasticDeformation(label_interpolation="linear"), noise())
    assert_same_image(ours.label.data, theirs.label.data)


def test_images_with_different_affines():
    compare(tio.Subject(image=noise().image, label=noise(matrix=AFFINES["permuted"]).label))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda image: image, lambda image: image.data),
        (lambda image: image.data, lambda tensor: tensor),
        (lambda image: image.numpy(), torch.from_numpy),
        (lambda image: image.as_sitk(), lambda image: torch.tensor(sitk.GetArrayFromImage(image))),
        (
            lambda image: nib.Nifti1Image(image.numpy()[0], image.affine),
            lambda image: torch.tensor(image.get_fdata()),
        ),
    ],
    ids=["Image", "tensor", "array", "SimpleITK", "nibabel"],
)
def test_kinds_of_input(wrap, unwrap):
    data = wrap(noise(matrix=AFFINES["permuted"]).image)
    before = unwrap(data).clone()
    ours = seeded(RandomElasticDeformation(), data)
    assert type(ours) is type(data)
    assert torch.equal(unwrap(data), before)
    assert_same_image(unwrap(ours), unwrap(seeded(tio.RandomElasticDeformation(), data)))


def test_dictionary_input():
    data = {name: image.data for name, image in noise().items()} | {"age": 45}
    options = {"include": ["image", "label"], "label_keys": ["label"]}
    ours = seeded(RandomElasticDeformation(**options), data)
    theirs = seeded(tio.RandomElasticDeformation(**options), data)
    assert_same_image(ours["image"], theirs["image"])
    assert_same_labels(ours["label"], theirs["label"])
    assert ours["age"] == 45


@pytest.mark.parametrize("options", [{}, {"exclude": ["label"]}, {"max_displacement": 0}], ids=str)
def test_result_shares_nothing_with_the_input(options):
    subject = noise()
    subject["notes"] = []
    result = RandomElasticDeformation(**options)(subject)
    result["notes"].append("changed")
    for name in ("image", "label"):
        result[name].data.zero_()
        result[name].affine[:] = 0
        assert torch.equal(subject[name].data, noise()[name].data)
        np.testing.assert_array_equal(subject[name].affine, np.eye(4))
    assert subject["notes"] == subject.applied_transforms == []


def test_without_copy_the_subject_is_changed_in_place():
    subject = noise()
    assert RandomElasticDeformation(copy=False)(subject) is subject
    assert not torch.equal(subject.image.data, noise().image.data)


def test_input_on_disk_stays_unloaded(tmp_path):
    noise().image.save(tmp_path / "image.nii")
    subject = tio.Subject(image=tio.ScalarImage(tmp_path / "image.nii"))
    compare(subject)
    assert not subject.image._loaded


def test_compose_replay_and_inverse():
    ours, theirs = (
        seeded(tio.Compose([tio.RandomFlip((0, 1)), elastic(), tio.RandomNoise()]), noise())
        for elastic in (RandomElasticDeformation, tio.RandomElasticDeformation)
    )
    assert_same_image(ours.image.data, theirs.image.data)
    assert_same_image(ours.get_composed_history()(noise()).image.data, ours.image.data)
    undone = [each.apply_inverse_transform() for each in (ours, theirs)]
    assert_same_labels(undone[0].label.data, undone[1].label.data)


def test_warns_of_folding():
    with pytest.warns(RuntimeWarning, match=r"dimensions: \[1\], so folding"):
        RandomElasticDeformation(max_displacement=(1, 9, 1))(noise())


def test_bad_input():
    with pytest.raises(ValueError, match="finite and invertible"):
        RandomElasticDeformation()(noise(matrix=affine(spacing=(1, 0, 1))))
    with pytest.raises(RuntimeError, match="spatial_shape"):
        RandomElasticDeformation()(tio.Subject(a=noise().image, b=noise((5, 5, 5)).image))


SMALL = [
    ("sct/t2.nii.gz", "sct/t2_seg-manual_labeled.nii.gz"),
    ("nibabel/anatomical.nii", None),
    ("nibabel/functional.nii", None),
    ("nibabel/example_nifti2.nii.gz", None),
    ("nibabel/resampled_anat_moved.nii", None),
    ("torchio_dicom", None),
    ("totalseg/example_ct_sm.nii.gz", "totalseg/example_seg.nii.gz"),
]
LARGE = [
    ("totalseg/example_ct.nii.gz", "totalseg/example_seg_fast_force_split.nii.gz"),
    ("niivue/CT_pitch.nii.gz", None),
    ("nibabel/example4d.nii.gz", None),
    ("pyradiomics/brain1_image.nrrd", "pyradiomics/brain1_label.nrrd"),
]


@pytest.mark.parametrize(
    ("image", "label"), SMALL + [pytest.param(*pair, marks=pytest.mark.slow) for pair in LARGE]
)
def test_real_volumes(samples, image, label):
    subject = tio.Subject(image=tio.ScalarImage(samples / "volumes" / image))
    if label:
        subject.add_image(tio.LabelMap(samples / "volumes" / label), "label")
    compare(subject)
