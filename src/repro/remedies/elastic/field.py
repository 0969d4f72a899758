"""The displacement field that TorchIO's control points stand for, in separable form."""

from dataclasses import dataclass
from functools import cached_property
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

    ITK rounds the image's corners to float32, which skews an oblique image's grid by a hair. The
    sum ignores that, and is off by at most `doubt` voxels. It only matters for a position that
    close to the image's edge, where the value jumps to the fill value: ask `reads_outside` there.
    """

    shape: tuple[int, ...]
    coefficients: Floats
    voxel_to_grid: Floats
    middle_in_grid: Floats

    @cached_property
    def weights(self) -> list[Floats]:
        scales = self.voxel_to_grid.diagonal()
        return [
            self._weights(axis, (np.arange(size) - (size - 1) / 2) * scales[axis])
            for axis, size in enumerate(self.shape)
        ]

    @cached_property
    def doubt(self) -> float:
        skew = np.abs(self.voxel_to_grid * (1 - np.eye(3))) @ np.subtract(self.shape, 1) / 2
        # A spline is no steeper than the difference between neighbouring coefficients.
        slopes = [np.abs(np.diff(self.coefficients, axis=axis)).max() for axis in (1, 2, 3)]
        return float(skew @ slopes)

    def reads_outside(self, voxels: NDArray[np.intp]) -> NDArray[np.bool_]:
        """For each of these `(n, 3)` voxels, whether ITK reads from beyond the image's edge."""
        size = np.array(self.shape)
        offsets = np.einsum("ab,vb->av", self.voxel_to_grid, voxels - (size - 1) / 2)
        weights = map(self._weights, range(3), offsets)
        positions = voxels + np.einsum("clmn,vl,vm,vn->vc", self.coefficients, *weights)
        return np.asarray(((positions < -0.5) | (positions >= size - 0.5)).any(axis=1))

    def _weights(self, axis: int, from_middle: Floats) -> Floats:
        """The uniform cubic B-spline of each control point, at each of these places on the grid."""
        knots = np.arange(self.coefficients.shape[1 + axis])
        gap = np.abs(self.middle_in_grid[axis] + from_middle[:, None] - knots)
        return np.asarray((np.maximum(2 - gap, 0) ** 3 - 4 * np.maximum(1 - gap, 0) ** 3) / 6)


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
    origin, spacing, direction = get_sitk_metadata_from_ras_affine(
        _checked(affine, len(shape) == 2)
    )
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

    mm_to_voxel = np.linalg.inv(voxel_to_mm)
    if len(shape) == 2:
        mm_to_voxel[2] = 0
    elif shape[2] == 1:
        mm_to_voxel[:, 2] = 0  # TorchIO takes every single slice for an axial one.
    points_mm = control_points.transpose(*grid_axes, 3)
    coefficients = np.einsum("cd,lmnd->clmn", mm_to_voxel, points_mm)
    return Field(size, coefficients, voxel_to_grid[grid_axes], np.take(middle_in_grid, grid_axes))


def _checked(affine: ArrayLike, is_slice: bool) -> Floats:
    matrix = np.asarray(affine, dtype=np.float64)
    if is_slice and matrix.shape == (3, 3):  # MONAI's form for a slice.
        in_plane, matrix = matrix, np.eye(4)
        matrix[np.ix_((0, 1), (0, 1, 3))] = in_plane[:2]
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
