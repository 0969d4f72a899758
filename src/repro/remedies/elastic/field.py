"""The displacement field that TorchIO's control points stand for, in separable form."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
import torchio as tio
from numpy.typing import ArrayLike, NDArray
from torchio.data.io import get_sitk_metadata_from_ras_affine

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Field:
    """How far from each output voxel its value is read, in voxels.

    Along array axis `c`, at voxel `(i, j, k)`, that is the sum over `l, m, n` of
    `coefficients[c, l, m, n] * weights[0][i, l] * weights[1][j, m] * weights[2][k, n]`.
    """

    coefficients: Floats
    weights: tuple[Floats, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.weights)


def spline_field(
    control_points: NDArray[np.floating[Any]],
    shape: tuple[int, ...],
    affine: ArrayLike,
    max_displacement: tuple[float, float, float],
) -> Field:
    """The field of `tio.ElasticDeformation(control_points)` on an image with this RAS affine.

    A `shape` of two numbers is a slice, which is deformed within its plane however that lies.
    Warns, as TorchIO does, if `max_displacement` could fold the image.
    """
    size = (*shape, 1)[:3]
    origin, spacing, direction = get_sitk_metadata_from_ras_affine(_checked(affine))
    # ITK lays the grid along the image's axes, in an order and sense that for oblique images
    # can turn on rounding. Only asking it, with an image of the true size, always agrees.
    image = sitk.Image(size, sitk.sitkUInt8)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    spline = sitk.BSplineTransformInitializer(image, [n - 3 for n in control_points.shape[:3]])
    tio.ElasticDeformation.parse_free_form_transform(spline, max_displacement)
    grid = spline.GetCoefficientImages()[0]

    voxel_to_mm = _index_to_mm(image)
    voxel_to_grid = np.linalg.solve(_index_to_mm(grid), voxel_to_mm)
    middle = (np.array(size) - 1) / 2
    middle_in_grid = grid.TransformPhysicalPointToContinuousIndex(origin + voxel_to_mm @ middle)
    grid_axes = np.abs(voxel_to_grid * size).argmax(axis=0)
    weights = []
    for axis, along in enumerate(grid_axes):
        steps = (np.arange(size[axis]) - middle[axis]) * voxel_to_grid[along, axis]
        knots = np.arange(control_points.shape[along])
        weights.append(_cubic_bspline(middle_in_grid[along] + steps[:, None] - knots))

    mm_to_voxel = np.linalg.inv(voxel_to_mm)
    if len(shape) == 2:
        mm_to_voxel[2] = 0
    elif shape[2] == 1:
        mm_to_voxel[:, 2] = 0  # TorchIO takes every single slice for an axial one.
    points_mm = control_points.transpose(*grid_axes, 3)
    return Field(np.einsum("cd,lmnd->clmn", mm_to_voxel, points_mm), tuple(weights))


def _checked(affine: ArrayLike) -> Floats:
    matrix = np.asarray(affine, dtype=np.float64)
    if matrix.shape != (4, 4):
        raise ValueError(f"The affine must be a 4×4 matrix, not one of shape {matrix.shape}")
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
        raise ValueError(
            f"The affine must be finite and invertible, but is {matrix.tolist()}. "
            "Check the image's header for a spacing of zero."
        )
    return matrix


def _index_to_mm(image: sitk.Image) -> Floats:
    matrix: Floats = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return matrix


def _cubic_bspline(offsets: Floats) -> Floats:
    distance = np.abs(offsets)
    weights: Floats = (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
    return weights
