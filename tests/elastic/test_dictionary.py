import numpy as np
import pytest
import torch
import torchio as tio
from monai.data import MetaTensor
from monai.transforms import Compose, LoadImaged

from repro.remedies import RandomElasticDeformationd
from tests.elastic.common import (
    AFFINES,
    assert_same_image,
    assert_same_labels,
    folding_allowed,
    noise,
)

pytestmark = folding_allowed
KEYS = ["image", "label"]


def deformation(**options):
    transform = RandomElasticDeformationd(KEYS, mode=["bilinear", "nearest"], **options)
    return transform.set_random_state(0)


def as_dictionary(subject):
    return {key: MetaTensor(subject[key].data, affine=subject[key].affine) for key in KEYS}


def assert_as_torchio(result, transform, subject):
    theirs = tio.ElasticDeformation(transform.control_points, (1, 1, 1))(subject)
    assert_same_image(result["image"].as_tensor(), theirs.image.data)
    assert_same_labels(result["label"].as_tensor(), theirs.label.data)


@pytest.mark.parametrize("name", AFFINES)
def test_same_as_torchio_with_the_same_control_points(name):
    subject = noise(matrix=AFFINES[name], channels=2)
    data, transform = as_dictionary(subject) | {"age": 45}, deformation()
    result = transform(data)
    assert_as_torchio(result, transform, subject)
    assert result["age"] == 45
    np.testing.assert_array_equal(result["label"].affine, AFFINES[name])
    result["image"].meta["note"] = "changed"
    assert "note" not in data["image"].meta
    assert torch.equal(data["image"], noise(channels=2).image.data)


def test_real_files_in_a_monai_pipeline(samples):
    image, label = (samples / f"volumes/sct/t2{end}.nii.gz" for end in ("", "_seg-manual"))
    load, transform = LoadImaged(KEYS, ensure_channel_first=True), deformation()
    result = Compose([load, transform])({"image": image, "label": label})
    subject = tio.Subject(image=tio.ScalarImage(image), label=tio.LabelMap(label))
    assert_as_torchio(result, transform, subject)


@pytest.mark.parametrize("locked", [0, 1, 2])
def test_control_points_are_distributed_as_torchios(locked):
    arguments = {"num_control_points": (9, 10, 11), "max_displacement": (1, 2, 3)}
    transform = deformation(locked_borders=locked, **arguments)
    transform.randomize()
    ours = transform.control_points
    theirs = tio.RandomElasticDeformation.get_params(*arguments.values(), locked)
    np.testing.assert_array_equal(ours == 0, theirs == 0)
    np.testing.assert_allclose(ours.max(axis=(0, 1, 2)), (1, 2, 3), rtol=0.05)
    np.testing.assert_allclose(ours.min(axis=(0, 1, 2)), (-1, -2, -3), rtol=0.05)


def test_follows_monais_seed():
    pipeline, data = Compose([deformation()]), as_dictionary(noise())
    first, again, other = (pipeline.set_random_state(seed)(data)["image"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    "wrap", [np.asarray, MetaTensor, lambda voxels: MetaTensor(voxels, affine=torch.eye(3))]
)
def test_slices(wrap):
    subject, transform = noise((30, 26, 1)), deformation()
    result = transform({key: wrap(subject[key].data[..., 0]) for key in KEYS})
    assert_as_torchio({key: result[key][..., None] for key in KEYS}, transform, subject)


def test_skipped_samples_have_the_same_type_as_deformed_ones():
    data = as_dictionary(noise())
    skipped = deformation(prob=0)(data)["label"]
    assert skipped.dtype == deformation()(data)["label"].dtype
    assert torch.equal(skipped, data["label"].float())


def test_missing_keys():
    data = as_dictionary(noise())
    only_label = {"label": data["label"]}
    result = deformation(allow_missing_keys=True)(only_label)
    assert torch.equal(result["label"], deformation()(data)["label"])
    with pytest.raises(KeyError, match="image"):
        deformation()(only_label)


def test_bad_input():
    with pytest.raises(ValueError, match="not 'cubic'"):
        RandomElasticDeformationd(KEYS, mode="cubic")
    with pytest.raises(ValueError, match="EnsureChannelFirstd"):
        deformation()({"image": torch.ones(1, 8, 8, 8), "label": torch.ones(8, 8, 8)})
