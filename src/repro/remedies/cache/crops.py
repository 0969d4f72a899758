"""MONAI's random crops, reading only the voxels that they keep.

The user's own transform runs on tensors that have a shape and metadata but no data (torch's
"meta" device). It draws its random numbers and updates the affine as it always does, and where
each result lies in its stand-in says what to read.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import (
    RandCropByPosNegLabeld,
    RandSpatialCropd,
    RandSpatialCropSamplesd,
    apply_transform,
)
from monai.utils import convert_to_tensor
from scipy.sparse.csgraph import connected_components

from .codec import Stored, with_state
from .entry import Entry
from .tiles import Array, Box
from .voxel_index import BACKGROUND, FOREGROUND, Blocks, ListedPositions, Positions

# Not their subclasses, which might look at the voxels.
CROPS = (RandSpatialCropd, RandSpatialCropSamplesd, RandCropByPosNegLabeld)

# Gives the array stored beside an entry for these settings, computing it the first time.
Derived = Callable[[Entry, Any, Callable[[], Array]], Array]


def read_crops(entry: Entry, crop: Any, derived: Derived, *, last: bool) -> Any | None:
    """What `crop` returns for the entry, or None, with nothing drawn, if it needs whole volumes."""
    decoder = entry.decoder
    nodes = decoder.members(entry.tree)
    volumes = {key: decoder.stored(nodes[key]) for key in crop.keys if key in nodes}
    cropped = {key: volume for key, volume in volumes.items() if volume and all(volume.shape)}
    if not cropped or len(cropped) < len(volumes):
        return None
    data: dict[Any, Any] = {}
    if isinstance(crop, RandCropByPosNegLabeld):
        if (positions := _positions(entry, nodes, crop, derived)) is None:
            return None
        for key in (crop.fg_indices_key, crop.bg_indices_key):
            nodes.pop(key, None)
        # The copy shares the original's cropper, and so its random state.
        crop = copy(crop)
        crop.fg_indices_key, crop.bg_indices_key = keys = object(), object()
        data.update(zip(keys, positions, strict=True))
    for key, node in nodes.items():
        data[key] = _stand_in(entry, cropped[key]) if key in cropped else decoder.decode(node)

    result = apply_transform(crop, data, lazy=False)
    samples = result if isinstance(result, list) else [result]
    for key, volume in cropped.items():
        boxes = np.array([_box(sample[key], volume.shape) for sample in samples])
        tensors = [_read(volume, box) for box in boxes] if last else _read_as_views(volume, boxes)
        for sample, tensor in zip(samples, tensors, strict=True):
            tracked = isinstance(sample[key], MetaTensor)
            sample[key] = with_state(tensor, vars(sample[key])) if tracked else tensor
    return result


def _positions(
    entry: Entry, nodes: dict[Any, Any], crop: Any, derived: Derived
) -> list[Any] | None:
    """The foreground's and background's positions: the pipeline's own, or else from the index."""
    stored = entry.decoder.stored
    given = [
        stored(nodes[key]) for key in (crop.fg_indices_key, crop.bg_indices_key) if key in nodes
    ]
    if given:
        lists = [ListedPositions(volume) for volume in given if volume]
        return lists if len(lists) == 2 else None
    label, image = stored(nodes.get(crop.label_key)), stored(nodes.get(crop.image_key))
    if label is None or len(label.shape) < 3:
        return None
    if crop.image_key in nodes and (image is None or image.shape[1:] != label.shape[1:]):
        return None
    if crop.cropper.fg_indices is not None or crop.cropper.bg_indices is not None:
        return None
    threshold = crop.cropper.image_threshold
    blocks = Blocks(label, image, threshold)
    counts = derived(entry, (crop.label_key, crop.image_key, threshold), blocks.counts)
    return [Positions(blocks, counts, side) for side in (FOREGROUND, BACKGROUND)]


def _stand_in(entry: Entry, volume: Stored) -> torch.Tensor:
    hollow = torch.empty(volume.shape, device="meta")
    state = volume.record.get("state")
    return with_state(hollow, entry.decoder.decode(state)) if state else hollow


def _box(view: torch.Tensor, shape: tuple[int, ...]) -> Array:
    """The first voxel of a view, and the one past its last, on each axis."""
    with torch._C.DisableTorchFunctionSubclass():
        start = np.array(np.unravel_index(int(view.storage_offset()), shape))
        return np.array([start, start + view.shape])


def _slices(box: Array) -> Box:
    return tuple(map(slice, *box.tolist()))


def _tensor(value: Any) -> torch.Tensor:
    tensor: torch.Tensor = value if isinstance(value, torch.Tensor) else convert_to_tensor(value)
    return tensor


def _read(volume: Stored, box: Array) -> torch.Tensor:
    return _tensor(volume.read(_slices(box)))


def _read_as_views(volume: Stored, boxes: Array) -> list[torch.Tensor]:
    """The crops, laid out so that later transforms can't tell them from MONAI's.

    MONAI's crops are views of one volume. A transform that writes into one therefore changes
    those that overlap it, and a sum over one rounds differently than over a contiguous array.
    So overlapping crops share a buffer, which has a spare voxel on each axis that was cut.
    """
    starts, stops = boxes[:, 0], boxes[:, 1]
    overlap = ((starts[:, None] < stops) & (starts < stops[:, None])).all(axis=2)
    groups = connected_components(overlap)[1] if len(boxes) > 1 else np.zeros(1)
    views = {}
    for group in set(groups):
        members = np.flatnonzero(groups == group)
        corner = starts[members].min(axis=0)
        shape = np.minimum(stops[members].max(axis=0) - corner + 1, volume.shape)
        buffer = np.zeros(shape, volume.dtype)
        for box in boxes[members]:
            volume.copy_to(buffer[_slices(box - corner)], _slices(box))
        tensor = _tensor(volume.restore(buffer))
        views.update({member: tensor[_slices(boxes[member] - corner)] for member in members})
    return [views[member] for member in sorted(views)]
