"""What each of MONAI's caches will hold, from the files' headers and one transformed sample.

The sample gives the bytes per voxel. Each item's voxels come from passing an empty tensor of its
shape and spacing through the pipeline's spatial transforms, which need no data when run lazily.
"""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any

import monai
import numpy as np
import torch
from monai.transforms import Compose, LoadImaged, Randomizable, Transform

from repro.errors import InputError
from repro.inputs.volumes import Header, read_header
from repro.measure.system import available_bytes
from repro.remedies.narrowing import narrowest

# Whole items that a worker holds at once: the one in hand, and a transform's or a batch's copy.
_ITEMS_IN_HAND = 2
# The model, the batches in flight and the page cache need some too.
_USABLE_SHARE = 0.8


@dataclass(frozen=True)
class ItemSize:
    voxels: int
    file_bytes: int
    memory_bytes: int
    persistent_bytes: int
    mapped_bytes: int


@dataclass(frozen=True)
class Option:
    """A cache, what it needs with the workers' copies counted, and whether there is room."""

    name: str
    memory_bytes: int
    disk_bytes: int
    fits: bool


@dataclass(frozen=True)
class CacheEstimate:
    """`extrapolated` names the transforms whose effect on size was taken from the one sample."""

    items: tuple[ItemSize, ...]
    extrapolated: tuple[str, ...] = ()

    @property
    def file_bytes(self) -> int:
        return sum(item.file_bytes for item in self.items)

    @property
    def persistent_bytes(self) -> int:
        return sum(item.persistent_bytes for item in self.items)

    @property
    def mapped_bytes(self) -> int:
        return sum(item.mapped_bytes for item in self.items)

    def memory_bytes(self, cache_rate: float = 1.0) -> int:
        """CacheDataset's size. It keeps the first items, whatever their sizes."""
        return sum(item.memory_bytes for item in self.items[: self._count(cache_rate)])

    def smart_bytes(self, cache_rate: float, replace_rate: float) -> int:
        """SmartCacheDataset's size with its replacements ready, averaged over its shuffles."""
        held = self._count(cache_rate)
        held = min(len(self.items), held + math.ceil(held * replace_rate))
        return self.memory_bytes() * held // len(self.items)

    def scaled_to(self, voxels: Sequence[int]) -> "CacheEstimate":
        """For other volumes of these sizes, at the same bytes per voxel."""
        totals = np.sum([list(vars(item).values()) for item in self.items], axis=0)
        per_voxel = totals / totals[0]
        items = (ItemSize(*map(round, (per_voxel * count).tolist())) for count in voxels)
        return replace(self, items=tuple(items))

    def options(
        self, cache_dir: str | Path = ".", *, num_workers: int = 0, room_bytes: int | None = None
    ) -> list[Option]:
        """Each cache against this machine's free disk, and its available memory or `room_bytes`."""
        room = _USABLE_SHARE * (available_bytes() if room_bytes is None else room_bytes)
        folder = Path(cache_dir).absolute()
        free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
        sizes = [item.memory_bytes for item in self.items]
        in_hand = _ITEMS_IN_HAND * max(1, num_workers) * max(sizes)
        needs = [("CacheDataset", sum(sizes) + in_hand, 0)]
        fitting = sum(total + in_hand <= room for total in accumulate(sizes))
        if (rate := fitting * 100 // len(sizes) / 100) < 1 and self._count(rate):
            needs += [(f"CacheDataset(cache_rate={rate})", self.memory_bytes(rate) + in_hand, 0)]
        # Even a cache that reads only crops loads each item whole once, to build its entry.
        needs += [("PersistentDataset", in_hand, self.persistent_bytes)]
        needs += [("MappedCacheDataset", in_hand, self.mapped_bytes)]
        return [Option(*need, fits=need[1] <= room and need[2] <= free) for need in needs]

    def _count(self, cache_rate: float) -> int:
        if not 0 <= cache_rate <= 1:
            raise InputError(f"cache_rate is {cache_rate}: give a share between 0 and 1")
        return int(len(self.items) * cache_rate)


def estimate_cache(data: Sequence[Mapping[Any, Any]], transform: Any) -> CacheEstimate:
    """Predict the caches of `data` under `transform`. Only the median-sized item is loaded."""
    compose = transform if isinstance(transform, Compose) else Compose(transform)
    steps = deepcopy(list(takewhile(_is_cached, compose.transforms)))
    loaders = [step for step in steps if isinstance(step, LoadImaged)]
    keys = [key for step in loaders for key in step.keys if len(data) and key in data[0]]
    if not keys:
        raise InputError(
            "nothing to estimate: give dictionaries of file names, and a pipeline that reads "
            "them with LoadImaged before its first random transform or plain function"
        )
    files = [{key: _paths(item[key]) for key in keys} for item in data]
    headers = [{key: read_header(paths[0]) for key, paths in item.items()} for item in files]
    voxels = [item[keys[0]].voxels for item in headers]
    chosen = int(np.argsort(voxels)[len(data) // 2])

    shapes = [_Shapes(item) for item in headers]
    arrays, storage = _follow(steps, deepcopy(data[chosen]), shapes, chosen)

    untyped = {key for step in loaders if step._loader.dtype is None for key in step.keys}
    sizes = np.zeros((len(data), 3))
    for key, array in arrays.items():
        tensor = torch.as_tensor(array).as_subclass(torch.Tensor).detach().cpu()
        counts = np.array(_relative(shapes, chosen, key)) * tensor.numel()
        in_files = np.array(
            [np.dtype(item.get(key, item[keys[0]]).dtype).itemsize for item in headers]
        )
        # With `dtype=None` and no later cast, each item keeps its own file's type.
        as_filed = key in untyped and in_files[chosen] == tensor.itemsize
        widths = in_files if as_filed else tensor.itemsize
        stored = 2 if tensor.dtype == torch.bfloat16 else narrowest(tensor.numpy()).itemsize
        sizes[:, 0] += counts * widths
        sizes[:, 1] += np.array(storage[key]) * _storage(array)[1] * widths / tensor.itemsize
        sizes[:, 2] += counts * np.minimum(widths, stored)
    items = (
        ItemSize(count, _file_bytes(item), *map(round, row.tolist()))
        for count, item, row in zip(voxels, files, sizes, strict=True)
    )
    by_content = [step for step in steps if getattr(step, "requires_current_data", False)]
    return CacheEstimate(tuple(items), tuple(type(step).__name__ for step in by_content))


def _follow(
    steps: list[Any], sample: Any, shapes: list["_Shapes"], chosen: int
) -> tuple[dict[Any, Any], dict[Any, list[float]]]:
    """Transform the sample and the shapes. Gives its arrays, and each one's storage in each item.

    Storage is relative to the sample's. PersistentDataset saves all of it, even behind a crop.
    """
    storage: dict[Any, list[float]] = {}
    for step in steps:
        before, sample = _arrays(sample), Compose([step])(sample)
        after = _arrays(sample)
        for item in shapes:
            if _needs_only_shapes(step):
                item.apply(step, before)
            item.notice(after, shapes[chosen].headers)
        for key, array in after.items():
            if key not in before or _storage(array) != _storage(before[key]):
                storage[key] = _relative(shapes, chosen, key)
    return after, storage


class _Shapes:
    """One item as empty tensors, which follow it through the spatial transforms."""

    def __init__(self, headers: dict[Any, Header]) -> None:
        self.headers = headers
        self._affines: dict[Any, Any] = {}
        self._hollow: dict[Any, Any] = {}

    def notice(self, arrays: dict[Any, Any], sampled: dict[Any, Header]) -> None:
        """Give a newly loaded volume the sample's orientation, at this item's spacing."""
        for key in (self.headers.keys() & arrays.keys()) - self._affines.keys():
            scale = np.divide(self.headers[key].spacing, sampled[key].spacing)
            affine = np.array(np.asarray(getattr(arrays[key], "affine", np.eye(4))))
            affine[:, : len(scale)] *= scale
            self._affines[key] = affine

    def apply(self, step: Any, arrays: dict[Any, Any]) -> None:
        for key in arrays.keys() - self._hollow.keys():
            source = self._source(key)
            empty = torch.empty(()).expand(1, *self.headers[source].shape[:3])
            fresh = monai.data.MetaTensor(empty, self._affines[source])
            self._hollow[key] = monai.data.MetaTensor(self._hollow.get(source, fresh))
        self._hollow = step(self._hollow, lazy=True)

    def voxels(self, key: Any) -> int:
        header = self.headers[self._source(key)]
        hollow = self._hollow.get(key, self._hollow.get(self._source(key)))
        spatial = header.shape[:3] if hollow is None else hollow.peek_pending_shape()
        return math.prod(map(int, (*spatial, *header.shape[3:])))

    def _source(self, key: Any) -> Any:
        """An array that a transform made, such as a copy, is taken to follow the first image."""
        return key if key in self.headers else next(iter(self.headers))


def _relative(shapes: list[_Shapes], chosen: int, key: Any) -> list[float]:
    sampled = shapes[chosen].voxels(key)
    return [item.voxels(key) / sampled for item in shapes]


def _is_cached(step: Any) -> bool:
    return isinstance(step, Transform) and not isinstance(step, Randomizable)


def _needs_only_shapes(step: Any) -> bool:
    monais = type(step).__module__.startswith("monai.")
    return monais and not getattr(step, "requires_current_data", True)


def _arrays(sample: Any) -> dict[Any, Any]:
    if not isinstance(sample, Mapping):
        raise InputError(f"the cached transforms give a {type(sample).__name__}, not a dictionary")
    return {key: a for key, a in sample.items() if isinstance(a, np.ndarray | torch.Tensor)}


def _storage(array: Any) -> tuple[int, int]:
    """The address and size of the memory behind an array."""
    if isinstance(array, torch.Tensor):
        return array.untyped_storage().data_ptr(), array.untyped_storage().nbytes()
    return array.ctypes.data, array.nbytes


def _paths(value: Any) -> list[Path]:
    names = [value] if isinstance(value, str | os.PathLike) else value
    return [Path(name).expanduser() for name in names]


def _file_bytes(item: dict[Any, list[Path]]) -> int:
    paths = [path for named in item.values() for path in named]
    return sum(file.stat().st_size for path in paths for file in [*path.rglob("*")] or [path])
