"""The peak memory of a `tio.Queue` and its workers, from its settings and a few loaded subjects.

What a worker needs for one subject depends on the reader and the transform, so it is measured, on
one worker. The rest follows from how the queue, `DataLoader` and glibc's allocator behave.
"""

import gc
import math
import multiprocessing
import sys
from collections.abc import Sized
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import psutil
import torch
import torchio as tio
from torch.utils.data import DataLoader, Dataset

from repro.errors import InputError

# DataLoader's default, which tio.Queue has no setting for.
PREFETCH = 2
# glibc gives a larger block straight back when it is freed. A smaller one may stay in the heap.
_LARGEST_KEPT_BYTES = 32 * 2**20
# A weighted sampler's float64 map, its normalised copy and their cumulative sum.
_WEIGHTS_BYTES_PER_VOXEL = 24
# The two fitted numbers. How much of the patches' heap is still there when the next epoch's
# workers are forked, and how near workers that drift apart come to all peaking at once.
_HEAP_KEPT = 0.8
_IN_STEP = 0.4
_POLL_S = 0.005


@dataclass(frozen=True)
class SubjectCost:
    """One transformed subject, and a worker's own memory: new, between subjects, and at most."""

    voxels: int
    # For each image: bytes per voxel, over all its channels.
    voxel_bytes: tuple[int, ...]
    new_bytes: int
    resting_bytes: int
    busy_bytes: int

    @property
    def size_bytes(self) -> int:
        return self.voxels * sum(self.voxel_bytes)


@dataclass(frozen=True)
class QueueEstimate:
    """`dataclasses.replace(estimate, num_workers=2)` tries another setting, and loads nothing."""

    cost: SubjectCost
    subjects: int
    max_length: int
    samples_per_volume: int
    sampler: Any
    num_workers: int
    batch_size: int
    process_bytes: int

    def __post_init__(self) -> None:
        _check(self.max_length, self.samples_per_volume, self.num_workers, self.batch_size)

    @property
    def patch_bytes(self) -> int:
        return self._patch_voxels * sum(self.cost.voxel_bytes)

    @property
    def parts(self) -> dict[str, int]:
        """What the tree holds at its fullest, over a run of several epochs."""
        filling = min(self.subjects, math.ceil(self.max_length / self.samples_per_volume))
        moments = (self._after_cutting(count) for count in range(filling + 1))
        return max(moments, key=lambda parts: sum(parts.values()))

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def _patch_voxels(self) -> int:
        return math.prod(map(int, self.sampler.patch_size))

    def _after_cutting(self, count: int) -> dict[str, int]:
        """The moment of a refill at which `count` subjects have been cut into patches."""
        cost, workers = self.cost, self.num_workers
        length = min(self.max_length, self.subjects * self.samples_per_volume)
        patches = min(length, count * self.samples_per_volume)
        ahead = min(PREFETCH * workers, self.subjects - count)
        # A worker that is still busy has yet to put its subject in shared memory.
        loading = _IN_STEP * (cost.busy_bytes - cost.resting_bytes) - cost.size_bytes
        temporaries = min(workers, ahead) * max(0, loading)
        used = min(workers, self.subjects)
        footprints = used * cost.resting_bytes + (workers - used) * cost.new_bytes
        if not workers:
            temporaries = max(0, cost.busy_bytes - cost.new_bytes - cost.size_bytes)
        if isinstance(self.sampler, tio.WeightedSampler):
            temporaries += _WEIGHTS_BYTES_PER_VOXEL * cost.voxels
        sizes = [self._patch_voxels * width for width in cost.voxel_bytes]
        heap = length * sum(size for size in sizes if size <= _LARGEST_KEPT_BYTES)
        return {
            "the trainer before the queue": self.process_bytes,
            "patches": patches * self.patch_bytes,
            "batches": 2 * self.batch_size * self.patch_bytes,
            "whole subjects": (ahead + 1) * cost.size_bytes,
            "workers' own memory": footprints,
            "temporaries": round(temporaries),
            # New workers inherit the freed patches' pages, and keep them as the trainer writes.
            "last epoch's patches": round(_HEAP_KEPT * heap) if workers else 0,
        }


def estimate_queue(
    subjects_dataset: Any,
    max_length: int,
    samples_per_volume: int,
    sampler: Any,
    *,
    num_workers: int = 0,
    batch_size: int = 1,
    process_bytes: int | None = None,
    loads: int = 6,
) -> QueueEstimate:
    """Predict the peak PSS of `tio.Queue` with these arguments, over its whole process tree.

    Args:
        batch_size: That of the loader which the queue goes into.
        process_bytes: What the trainer holds without the queue. By default, what this process
            holds now, so call this once the model is built.
        loads: How many subjects to load and transform, spread evenly over the data set. Raise it
            where their sizes vary, or where a costly transform is seldom drawn.
    """
    _check(max_length, samples_per_volume, num_workers, batch_size)
    if sys.platform != "linux":
        raise InputError(f"the queue's estimate models Linux's fork, and this is {sys.platform}")
    if not isinstance(sampler, tio.data.PatchSampler):
        raise InputError(f"sampler is {sampler!r}: give one such as tio.UniformSampler(96)")
    if not isinstance(subjects_dataset, Dataset):
        kind = type(subjects_dataset).__name__
        raise InputError(f"subjects_dataset is a {kind}: give a tio.SubjectsDataset")
    if loads < 1:
        raise InputError(f"loads is {loads}: at least one subject has to be loaded")
    if process_bytes is None:
        process_bytes = psutil.Process().memory_full_info().pss
    cost = _measure(subjects_dataset, sampler, loads)
    settings = (max_length, samples_per_volume, sampler, num_workers, batch_size)
    return QueueEstimate(cost, len(cast(Sized, subjects_dataset)), *settings, process_bytes)


def _check(max_length: int, samples_per_volume: int, num_workers: int, batch_size: int) -> None:
    for name, value, least in (
        ("max_length", max_length, 1),
        ("samples_per_volume", samples_per_volume, 1),
        ("num_workers", num_workers, 0),
        ("batch_size", batch_size, 1),
    ):
        if not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} is {value!r}: give a whole number, {least} or more")


def _measure(dataset: Any, sampler: Any, loads: int) -> SubjectCost:
    """Load subjects on one real worker, one an epoch, so that it can be read at rest too."""
    wanted: list[int] = []
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=wanted,
        collate_fn=lambda subject: subject,
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="fork",
        # Or a full collection, should one fall among these few loads, would count as theirs.
        worker_init_fn=lambda _: gc.freeze(),
        # Its own, so that an estimate does not change a seeded run.
        generator=torch.Generator(),
    )
    others = set(multiprocessing.active_children())
    list(loader)
    (worker,) = set(multiprocessing.active_children()) - others

    def own_bytes() -> int:
        return int(psutil.Process(worker.pid).memory_full_info().uss)

    new_bytes, readings = own_bytes(), []
    try:
        with ThreadPoolExecutor(1) as thread:
            for place in range(loads):
                wanted[:] = [(2 * place + 1) * len(dataset) // (2 * loads)]
                loading, busy_bytes = thread.submit(list, loader), 0
                while wait([loading], _POLL_S).not_done:
                    busy_bytes = max(busy_bytes, own_bytes())
                (subject,) = loading.result()
                # It refuses a subject that is smaller than a patch.
                sampler(subject)
                rest_bytes = own_bytes()
                readings.append((math.prod(subject.spatial_shape), rest_bytes, busy_bytes))
    finally:
        worker.terminate()
        worker.join()
    images = [image.data for image in subject.get_images(intensity_only=False)]
    voxels, resting, busy = np.transpose(readings)
    return SubjectCost(
        voxels=round(voxels.mean()),
        voxel_bytes=tuple(len(data) * data.element_size() for data in images),
        new_bytes=new_bytes,
        # What the allocator keeps is luck, which evens out over several workers.
        resting_bytes=int(resting.mean()),
        busy_bytes=int(max(resting.max(), busy.max())),
    )
