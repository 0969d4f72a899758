import numpy as np
import pytest
import torch
import torchio as tio
from monai.data import MetaTensor, list_data_collate

from repro.remedies import BatchElasticDeformation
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
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


def stacked(subjects):
    return [torch.stack([each[name].data for each in subjects]) for name in ("image", "label")]


def compare(subjects, device, seed=0, **options):
    theirs = seeded(list, map(tio.RandomElasticDeformation(**options), subjects), seed=seed)
    batch = [each.to(device) for each in stacked(subjects)]
    affines = np.stack([each.image.affine for each in subjects])
    images, labels = seeded(BatchElasticDeformation(**options), *batch, affine=affines, seed=seed)
    assert (images.device.type, labels.device.type, labels.dtype) == (device, device, torch.uint8)
    for image, label, expected in zip(images.cpu(), labels.cpu(), theirs, strict=True):
        assert_same_image(image, expected.image.data)
        assert_same_labels(label, expected.label.data)
    torch.testing.assert_close([each.cpu() for each in batch], stacked(subjects))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("shape", [(20, 24, 17), (30, 26, 1)])
@pytest.mark.parametrize("options", [{"num_control_points": (7, 6, 8)}, {"p": 0.5}], ids=str)
def test_same_as_torchio_on_each_sample_in_turn(device, shape, options):
    compare([noise(shape, matrix, channels=2) for matrix in AFFINES.values()], device, **options)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_edge_of_an_oblique_image_is_where_itk_puts_it(device):
    subject, seed = edge_case()
    compare([subject], device, seed)


def test_slices_stay_in_their_plane():
    images, _ = stacked([noise((40, 40, 1))])
    deform = BatchElasticDeformation(max_displacement=2)
    assert torch.equal(seeded(deform, images[..., 0]), seeded(deform, images)[..., 0])
    coronal = seeded(deform, images[..., 0], affine=affine((90, 0, 0)))
    assert not torch.allclose(coronal, images[..., 0], atol=0.1)
    assert (coronal == images.min()).float().mean() < 0.05


def test_metatensors_bring_their_affines():
    matrices = np.stack([AFFINES["permuted"], AFFINES["sheared"]])
    voxels = noise().image.data
    batch = list_data_collate([MetaTensor(voxels, affine=matrix) for matrix in matrices])
    result = seeded(BatchElasticDeformation(), batch)
    expected = seeded(BatchElasticDeformation(), batch.as_tensor(), affine=matrices)
    assert torch.equal(result.as_tensor(), expected)
    np.testing.assert_array_equal(result.affine, matrices)


@pytest.mark.parametrize(
    ("given", "returned"), [(torch.int16, torch.float32), (torch.bfloat16, torch.bfloat16)]
)
def test_types(given, returned):
    _, voxels = stacked([noise()])
    large = voxels.long() + 2**40
    images, labels = BatchElasticDeformation()(voxels.to(given), large)
    assert (images.dtype, labels.dtype) == (returned, torch.int64)
    assert torch.isin(labels, large).all()


def test_does_nothing_in_evaluation():
    batch = stacked([noise()])
    torch.testing.assert_close(BatchElasticDeformation().eval()(*batch), batch, rtol=0, atol=0)


def test_bad_input():
    deform = BatchElasticDeformation()
    images, labels = stacked([noise(), noise()])
    with pytest.raises(ValueError, match=r"not of shape \(20, 24, 17\)"):
        deform(images[0, 0])
    with pytest.raises(ValueError, match="channel axis"):
        deform(images, labels[:, 0])
    with pytest.raises(ValueError, match=r"\(2, 4, 4\)"):
        deform(images, affine=np.stack([np.eye(4)] * 3))
    with pytest.raises(ValueError, match="greater than 3, not 2"):
        BatchElasticDeformation(num_control_points=2)
