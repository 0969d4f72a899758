"""Apply a field to volumes on the CPU, block by block, without ever storing the whole field."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from repro.remedies.elastic import kernels
from repro.remedies.elastic.field import Field
from repro.remedies.elastic.kernels import Array

# Sized so that a block's positions stay in the core's own cache until every channel has used them.
STRIP_VOXELS = 1024
BLOCK_VOXELS = 16384


def resample(field: Field, volumes: Sequence[tuple[torch.Tensor, str]]) -> list[torch.Tensor]:
    """Deform each `(C, W, H, D)` tensor with its interpolation, "linear" or "nearest".

    The results are float32. What comes from outside the image is the channel's minimum.
    """
    shape = field.shape
    if math.prod(shape) > kernels.MAX_VOXELS:
        raise ValueError(
            f"An image of shape {shape} has over {kernels.MAX_VOXELS:,} voxels. Crop it first."
        )
    results = [np.empty((len(volume), *shape), np.float32) for volume, _ in volumes]
    channels = [
        (source, source.min(), mode, out.reshape(shape[0], -1))
        for (volume, mode), result in zip(volumes, results, strict=True)
        for source, out in zip(map(_flat, volume), result, strict=True)
    ]
    for start, corners, fractions, closest in _blocks(field):
        for source, fill, mode, out in channels:
            if mode == "linear":
                kernels.read_linear(source, fill, corners, fractions, shape, out, *start)
            else:
                kernels.read_nearest(source, fill, closest, out, *start)
    return [torch.from_numpy(result) for result in results]


def _blocks(field: Field) -> Iterator[tuple[tuple[int, int], Array, Array, Array]]:
    """Each block's first plane and voxel, and `kernels.locate`'s answers (in reused arrays)."""
    shape = width, height, depth = field.shape
    along_i, along_j, along_k = field.weights
    # einsum and not matmul, whose BLAS would start a thread for each core in every worker.
    rows = np.einsum("clmn,kn->clmk", field.coefficients, along_k, order="C")
    strip_rows = math.ceil(STRIP_VOXELS / depth)
    for j in range(0, height, strip_rows):
        strip = np.einsum("jm,clmk->cljk", along_j[j : j + strip_rows], rows, order="C")
        indices = np.indices((1, *strip.shape[2:]), dtype=np.float64).reshape(3, -1)
        indices[1] += j
        length = indices.shape[1]
        strip = strip.reshape(3, -1, length)
        planes = math.ceil(BLOCK_VOXELS / length)
        corners, closest = np.empty((2, planes, length), np.int32)
        fractions = np.empty((3, planes, length), np.float32)
        margins = np.empty((planes, length))
        answers = corners, fractions, closest, margins
        for i in range(0, width, planes):
            weights = along_i[i : i + planes]
            if kernels.locate(strip, indices, weights, i, shape, field.doubt, *answers):
                unsure = np.flatnonzero(np.abs(margins[: len(weights)]) <= field.doubt)
                voxels = np.transpose(np.unravel_index(unsure, (planes, length // depth, depth)))
                outside = unsure[field.reads_outside(np.add(voxels, (i, j, 0)))]
                corners.flat[outside] = closest.flat[outside] = -1
            yield (i, j * depth), corners[: len(weights)], fractions, closest[: len(weights)]


def _flat(channel: torch.Tensor) -> Array:
    """The voxels in C order, in a type that the kernels are compiled for."""
    if str(channel.dtype).removeprefix("torch.") not in kernels.SOURCE_TYPES:
        channel = channel.float()
    voxels = channel.detach().numpy()
    if voxels.flags.c_contiguous:
        return voxels.reshape(-1)
    # Images read from files are in Fortran order. A compact copy of a slice turns within cache.
    ordered = np.empty(voxels.shape, voxels.dtype)
    for j in range(voxels.shape[1]):
        ordered[:, j] = voxels[:, j].copy(order="K")
    return ordered.reshape(-1)
