"""Inputs for the elastic tests, and what counts as the same result as TorchIO's."""

import numpy as np
import pytest
import torch
import torchio as tio
from scipy.spatial.transform import Rotation

# The test images are small enough for the default displacement to fold them.
folding_allowed = pytest.mark.filterwarnings("ignore:The maximum displacement is larger")


def affine(degrees=(0, 0, 0), spacing=(1, 1, 1), origin=(0, 0, 0), shear=0.0):
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    matrix = np.eye(4)
    matrix[:3, :3] = rotation @ (np.eye(3) + shear * np.eye(3, k=1)) * spacing
    matrix[:3, 3] = origin
    return matrix


AFFINES = {
    "identity": affine(),
    "LPS, anisotropic": affine(spacing=(-0.8, -1.1, 2.5), origin=(90, 120, -300)),
    "permuted": affine(spacing=(1, -2, 1.5))[[2, 0, 1, 3]],
    "strongly oblique": affine((30, -20, 25), (2, 1, 1.5), (-80, 40, 10)),
    "tied at 45 degrees": affine((0, 0, 45)),
    "sheared": affine((10, 50, -70), shear=0.4),
}


def noise(shape=(20, 24, 17), matrix=None, channels=1):
    """Every voxel differs from its neighbours, so that any error in position shows."""
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(channels, *shape, generator=generator) + torch.arange(channels).view(
        -1, 1, 1, 1
    )
    label = torch.randint(1, 200, (1, *shape), generator=generator, dtype=torch.uint8)
    return tio.Subject(
        image=tio.ScalarImage(tensor=image, affine=matrix),
        label=tio.LabelMap(tensor=label, affine=matrix),
    )


def edge_case():
    """A subject and a seed for which the separable field alone misplaces a voxel at the edge."""
    return noise((60, 60, 6), affine((3, -2, 25), origin=(900, -800, 700))), 38


def seeded(transform, *inputs, seed=0, **options):
    torch.manual_seed(seed)
    return transform(*inputs, **options)


def assert_same_image(ours, theirs):
    values = theirs[theirs.isfinite()]
    tolerance = 1e-3 * float(values.max() - values.min())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)


def assert_same_labels(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours != theirs).sum() <= theirs.numel() / 10_000
