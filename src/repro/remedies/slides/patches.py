"""A slide's grid of patches, as one bag or as a stream."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, Unpack

import numpy as np
import torch
from monai.data import MetaTensor
from numpy.typing import NDArray

from .bag import filler_count, gather, passing, ranks
from .cutter import Cutter, open_cutter
from .options import Keywords, Options, PatchSize, checked

# A sorted stream holds its patches up to this size. Above it, it cuts them a second time.
SORTED_BYTES = 48 * 2**20

Stream = Iterator[tuple[NDArray[Any], NDArray[np.int64]]]


def grid_patches(
    path: str | os.PathLike[str], patch_size: PatchSize, **options: Unpack[Keywords]
) -> MetaTensor:
    """What MONAI's `GridPatch` returns for a level of a slide, without loading that level.

    Args:
        path: A TIFF-based slide: SVS, NDPI, OME-TIFF, Philips or generic TIFF.
        patch_size: (rows, columns), or one number for a square. 0 or None takes a whole axis.
        level: The stored pyramid level, 0 by default. Sizes and locations are in its pixels.
        offset: The first patch's corner. With `pad_mode` it may be negative.
        num_patches: Keep this many. With no `threshold`, constant patches make up a shortfall.
        overlap: The fraction that neighbours share, for both axes or for each.
        sort_fn: Keep the `num_patches` lowest ("min") or highest ("max") sums, in that order,
            instead of the first. Ties stay in row-major order.
        threshold: Keep the patches whose sum over pixels and channels is below this.
        pad_mode: Keep the patches that cross the edge, padded by "constant", "edge", "reflect",
            "symmetric" or "wrap" (or PyTorch's names for them). By default they are dropped.
        constant_values: The value of constant padding and constant patches, 0 by default.
        threads: How many decode at once. By default `torch.get_num_threads()`, at most 8, and one
            in a worker process.

    Returns:
        The patches as (patches, channels, rows, columns), in the slide's own type.
        `meta["location"]` holds their corners as (2, patches).

    Raises:
        ValueError: An option is invalid, or the file is truncated, damaged or unsupported.
    """
    settings = checked(patch_size, **options)
    with open_cutter(path, settings) as cutter:
        patches, locations = gather(cutter, settings)
    meta = MetaTensor.get_default_meta() | {
        "location": locations.T,
        "count": len(patches),
        "spatial_shape": np.tile(np.array(settings.patch_size), (len(patches), 1)).T,
        "offset": settings.offset,
    }
    bag = MetaTensor(torch.from_numpy(patches), meta=meta)
    bag.is_batch = True
    return bag


def iter_grid_patches(
    path: str | os.PathLike[str], patch_size: PatchSize, **options: Unpack[Keywords]
) -> Iterator[tuple[torch.Tensor, tuple[int, int]]]:
    """Yield `(patch, (row, column))` for each patch of `grid_patches`, in the same order.

    Each patch owns its memory. The file is opened when the first patch is asked for, and with
    `sort_fn` that one comes only after the whole level has been read.
    """
    # Checked here, because a generator would put off the error until it is first used.
    return _stream(path, checked(patch_size, **options))


def _stream(
    path: str | os.PathLike[str], options: Options
) -> Iterator[tuple[torch.Tensor, tuple[int, int]]]:
    with open_cutter(path, options) as cutter:
        most = min(options.num_patches or cutter.count, cutter.count)
        found: Stream
        if not options.sort_fn:
            found = _in_grid_order(cutter, options)
        elif most * cutter.patch_bytes <= SORTED_BYTES:
            found = zip(*gather(cutter, replace(options, num_patches=most)), strict=True)
        else:
            found = _in_sorted_order(cutter, options)
        for patch, location in islice(found, most):
            yield torch.from_numpy(patch.copy()), tuple(location.tolist())
        for _ in range(filler_count(most, options)):
            yield torch.from_numpy(np.full(cutter.patch_shape, cutter.fill)), (0, 0)


def _in_grid_order(cutter: Cutter, options: Options) -> Stream:
    scratch = cutter.scratch()
    for run in cutter.runs():
        sums = cutter.cut(*run, scratch)
        locations = cutter.locations(cutter.numbers(*run))
        for patch in passing(sums, options).tolist():
            yield scratch[patch], locations[patch]


def _in_sorted_order(cutter: Cutter, options: Options) -> Stream:
    scratch = cutter.scratch()
    sums = np.concatenate([cutter.cut(*run, scratch) for run in cutter.runs()])
    numbers = passing(sums, options)
    for number in numbers[np.argsort(ranks(sums[numbers], options), kind="stable")]:
        cutter.cut(*cutter.lone_run(number), scratch)
        yield scratch[0], cutter.locations(number)
