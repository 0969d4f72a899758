"""The compiled loops. Each works on one block: a few planes by a strip of each plane's voxels.

They are compiled on import, so forked workers inherit them, and cached on disk, so spawned
workers only load them. They start no threads, and so are safe to fork.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from repro.remedies.compiling import compiled

Array = NDArray[Any]

SOURCE_TYPES = ("uint8", "int16", "int32", "int64", "float32", "float64")
MAX_VOXELS = 2**31 - 1
# Only fused multiply-adds: the rest of fast-math would assume that there are no NaNs.
_compiled = partial(compiled, fastmath={"contract"})


@_compiled(
    "i8(f8[:, :, ::1], f8[:, ::1], f8[:, ::1], i8, UniTuple(i8, 3), f8,"
    " i4[:, ::1], f4[:, :, ::1], i4[:, ::1], f8[:, ::1])"
)
def locate(
    strip: Array,
    indices: Array,
    weights: Array,
    first_plane: int,
    shape: tuple[int, int, int],
    doubt: float,
    corners: Array,
    fractions: Array,
    closest: Array,
    margins: Array,
) -> int:
    """Find where each voxel of the block reads from.

    `strip[axis, knot, voxel]` is the field with only the first axis left to sum over, `weights`
    that axis's weights for the block's planes, and `indices[axis, voxel]` the strip's place in
    plane 0. Fills in the flat index of the lowest of the eight neighbours and of the closest one
    (both -1 if over `doubt` outside the image), the distance from the lowest along each axis, and
    the distance to the image's edge (negative outside). Returns how many are within `doubt` of it.

    Positions are float64, as in ITK: in float32 a few would land across the image's edge.
    """
    length = strip.shape[2]
    corner, near = np.empty(length), np.empty(length)
    unsure = 0
    for plane in range(len(weights)):
        knot = min(np.argmax(weights[plane] > 0), weights.shape[1] - 4)
        w0, w1, w2, w3 = weights[plane, knot : knot + 4]
        margin = margins[plane]
        corner[:], near[:], margin[:] = 0.0, 0.0, np.inf
        for axis in range(3):
            size = float(shape[axis])
            shift = float(first_plane + plane if axis == 0 else 0)
            c0, c1 = strip[axis, knot], strip[axis, knot + 1]
            c2, c3 = strip[axis, knot + 2], strip[axis, knot + 3]
            index, fraction = indices[axis], fractions[axis, plane]
            for v in range(length):
                x = w0 * c0[v] + w1 * c1[v] + w2 * c2[v] + w3 * c3[v] + (index[v] + shift)
                to_edge = size / 2 - abs(x - (size - 1) / 2)
                margin[v] = to_edge if to_edge < margin[v] else margin[v]
                # Written so that even a NaN ends up within the array.
                x = x if x > 0 else 0.0
                x = x if x < size - 1 else size - 1
                low = np.floor(x)
                fraction[v] = x - low
                corner[v] = corner[v] * size + low
                near[v] = near[v] * size + np.floor(x + 0.5)
        for v in range(length):
            inside = margin[v] >= -doubt
            corners[plane, v] = np.int32(corner[v] if inside else -1.0)
            closest[plane, v] = np.int32(near[v] if inside else -1.0)
            unsure += abs(margin[v]) <= doubt
    return unsure


@_compiled(*(f"void({t}[::1], f4, i4[:, ::1], f4[:, ::1], i8, i8)" for t in SOURCE_TYPES))
def read_nearest(
    source: Array, fill: float, closest: Array, out: Array, first_plane: int, first_voxel: int
) -> None:
    for plane in range(len(closest)):
        row = out[first_plane + plane, first_voxel:]
        for v in range(closest.shape[1]):
            at = closest[plane, v]
            row[v] = np.float32(source[np.uint32(at)]) if at >= 0 else fill


@numba.njit(inline="always")
def _between(source: Array, at: Any, step: Any, fraction: Any) -> Any:
    low = np.float32(source[at])
    return low + (np.float32(source[at + step]) - low) * fraction


@_compiled(
    *(
        f"void({t}[::1], f4, i4[:, ::1], f4[:, :, ::1], UniTuple(i8, 3), f4[:, ::1], i8, i8)"
        for t in SOURCE_TYPES
    )
)
def read_linear(
    source: Array,
    fill: float,
    corners: Array,
    fractions: Array,
    shape: tuple[int, int, int],
    out: Array,
    first_plane: int,
    first_voxel: int,
) -> None:
    # Unsigned indices spare numba's test for negative ones.
    stay, plane_step, row_step = np.uint64(0), np.uint64(shape[1] * shape[2]), np.uint64(shape[2])
    for plane in range(len(corners)):
        row = out[first_plane + plane, first_voxel:]
        along_i, along_j, along_k = fractions[0, plane], fractions[1, plane], fractions[2, plane]
        for v in range(corners.shape[1]):
            if corners[plane, v] < 0:
                row[v] = fill
                continue
            at = np.uint64(corners[plane, v])
            fi, fj, fk = along_i[v], along_j[v], along_k[v]
            # A neighbour without weight is not read: it may lie past the edge, or be NaN.
            di = plane_step if fi > 0 else stay
            dj = row_step if fj > 0 else stay
            dk = np.uint64(fk > 0)
            a, b = _between(source, at, dk, fk), _between(source, at + dj, dk, fk)
            c, d = _between(source, at + di, dk, fk), _between(source, at + di + dj, dk, fk)
            front, back = a + (b - a) * fj, c + (d - c) * fj
            row[v] = front + (back - front) * fi
