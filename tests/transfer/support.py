"""Data sets that tell where each value came from, and ways to see what a loader leaves behind."""

import multiprocessing
import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import torch
import torchio as tio
from torch.utils.data import Dataset

from repro.remedies import PatchQueue

SHAPE = (30, 28, 26)
SIDE = 24
PATCH_BYTES = SIDE**3 * (4 + 2)
AFFINE = np.array([[0, -2, 0, 10], [1.5, 0, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1.0]])


class Volumes(Dataset):
    """Sample i is filled with i, beside one draw from each random generator."""

    def __init__(self, count=12, side=24, fault=None):
        self.count, self.side, self.fault = count, side, fault

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.fault and index == self.count // 2:
            self.fault()
        return {
            "image": torch.full((self.side,) * 3, float(index)),
            "label": np.full((self.side,) * 3, index, np.int16),
            "draws": torch.tensor([torch.rand(()), np.random.rand(), random.random()]),
            "index": index,
            "name": f"sample {index}",
        }


def unreadable_scan():
    raise ValueError("this scan is unreadable")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Once:
    """Calls `fault` in the first process that gets here, and never again."""

    def __init__(self, fault, folder):
        self.fault, self.mark = fault, folder / "happened"

    def __call__(self, subject=None):
        try:
            self.mark.touch(exist_ok=False)
        except FileExistsError:
            return subject
        return self.fault()


def subject(number, shape=SHAPE, **extra):
    voxels = torch.arange(np.prod(shape), dtype=torch.float32).view(1, *shape) + number / 4
    return tio.Subject(
        image=tio.ScalarImage(tensor=voxels, affine=AFFINE),
        label=tio.LabelMap(tensor=torch.full((1, *shape), number).short(), affine=AFFINE),
        number=number,
        **extra,
    )


def patch_queue(count=6, transform=None, subjects=None, **options):
    dataset = tio.SubjectsDataset(subjects or [subject(i) for i in range(count)], transform)
    defaults = {
        "sampler": tio.UniformSampler(SIDE),
        "samples_per_volume": 4,
        "max_bytes": 16 * PATCH_BYTES,
        "num_workers": 2,
        # Any other way of starting would put the subjects' own tensors in shared memory.
        "multiprocessing_context": "fork",
    }
    return PatchQueue(dataset, **defaults | options)


def signature(patches):
    return [(patch.number, *patch.location.tolist()) for patch in patches]


def shared_buffers(pid="self"):
    """The shared storages that a process has mapped, and their sizes."""
    found = {}
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "/dev/shm/torch_" in line:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            found[line.split()[5]] = stop - start
    return found


def leftovers():
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("repro")}
    files = {path.name for path in Path("/dev/shm").glob(f"torch_{os.getpid()}_*")}
    workers = {worker.pid for worker in multiprocessing.active_children()}
    return threads | files | workers | set(shared_buffers())


def footprint():
    """Open files and private bytes, over this process and its workers."""
    processes = [psutil.Process(p.pid) for p in multiprocessing.active_children()]
    processes.append(psutil.Process())
    return sum(p.num_fds() for p in processes), sum(p.memory_full_info().uss for p in processes)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        assert_same(vars(ours), vars(theirs))
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs.keys() - {"id"}:  # MONAI notes each transform's address.
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs
