"""SharedBatchLoader.

Time per batch from two workers to a trainer that reads every byte and does nothing else. The
samples are random numbers already in memory, so only collating and moving them is timed. Each
loader has its default settings and runs one epoch a time; figures are medians of interleaved runs.
"Steady" leaves out the first 12 batches, in which buffers are made, and the workers' end. "Whole
epoch" includes both. The 315 MiB batch is two BraTS-sized samples with their labels.
"""

import importlib.util
import statistics
import time
from functools import partial

import monai
import numpy as np
import torch
import torchio as tio
from torch.utils.data import DataLoader

from benchmarks.harness import Row, not_run, speedup
from repro.measure.steps import read_batch
from repro.remedies import SharedBatchLoader

BRATS = (192, 224, 192)
WARM_UP = 12


def sample(shape):
    return {
        "data": torch.rand(4, *shape),
        "labels": torch.randint(4, (1, *shape), dtype=torch.int32),
    }


def epoch_s(loader):
    """Seconds per batch: once steady, and over the whole epoch."""
    ends = [time.perf_counter()]
    for batch in loader:
        read_batch(batch)
        ends.append(time.perf_counter())
    del batch
    whole_s = (time.perf_counter() - ends[0]) / (len(ends) - 1)
    return (ends[-1] - ends[WARM_UP]) / (len(ends) - 1 - WARM_UP), whole_s


def both(loader, repeats):
    """Median (steady, whole) seconds per batch: ours, then the wrapped loader's."""
    runs = [(epoch_s(SharedBatchLoader(loader)), epoch_s(loader)) for _ in range(repeats)]
    return np.median(runs, axis=0).tolist()


def loader_of(kind, item, batch_size, batches):
    return kind([item] * batch_size * batches, batch_size=batch_size, num_workers=2)


def batchgenerators_s(batch):
    from batchgenerators.dataloading.data_loader import SlimDataLoaderBase
    from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter

    class Same(SlimDataLoaderBase):
        def generate_train_batch(self):
            return batch

    augmenter = MultiThreadedAugmenter(Same(None, 2), None, 2, 1)
    ends = []
    for _ in range(9):
        read_batch(next(augmenter))
        ends.append(time.perf_counter())
    augmenter._finish()
    return statistics.mean(np.diff(ends[2:]))


def large_rows():
    brats = sample(BRATS)
    ours, theirs = both(loader_of(DataLoader, brats, 2, 40), repeats=3)
    yield speedup("315 MiB, steady", ours[0], "DataLoader", theirs[0], target=4)
    yield speedup("315 MiB, whole epoch of 40", ours[1], "DataLoader", theirs[1])
    work = "315 MiB, steady"
    if importlib.util.find_spec("batchgenerators"):
        batch = {key: np.stack([value.numpy()] * 2) for key, value in brats.items()}
        yield speedup(work, ours[0], "batchgenerators, NumPy batches", batchgenerators_s(batch))
    else:
        yield not_run(work, "batchgenerators")


def medium_rows():
    patch = sample((96, 96, 96))
    subject = tio.Subject({key: tio.ScalarImage(tensor=value) for key, value in patch.items()})
    with_meta = {key: monai.data.MetaTensor(value) for key, value in patch.items()}
    arrays = {key: value.numpy() for key, value in patch.items()}
    for name, kind, item in [
        ("DataLoader", DataLoader, patch),
        ("MONAI's DataLoader", monai.data.DataLoader, with_meta),
        ("SubjectsLoader", tio.SubjectsLoader, subject),
        ("DataLoader, NumPy batches", partial(DataLoader, collate_fn=list), arrays),
    ]:
        ours, theirs = both(loader_of(kind, item, 2, 40), repeats=3)
        yield speedup("34 MiB, steady", ours[0], name, theirs[0])


def small_rows():
    for work, item, batch_size in [
        ("384 KiB of images", (torch.rand(3, 32, 32), 1), 32),
        ("512 bytes in one tensor", torch.rand(16), 8),
        ("8 short strings", "text", 8),
    ]:
        (_, ours_s), (_, theirs_s) = both(loader_of(DataLoader, item, batch_size, 2000), repeats=5)
        yield Row(
            f"{work}, whole epoch of 2,000",
            f"{ours_s * 1e6:,.0f} µs",
            f"DataLoader: {theirs_s * 1e6:,.0f} µs",
            f"{ours_s / theirs_s:.2f} of its time",
            "at most 1.1",
            ours_s <= 1.1 * theirs_s,
        )


def run():
    yield from small_rows()
    yield from medium_rows()
    yield from large_rows()
