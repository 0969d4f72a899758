"""Which subjects a rank cuts in an epoch, in what order, and how many patches from each."""

from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset


class Job(NamedTuple):
    subject: int
    patches: int
    seed: int


def listed_subjects(dataset: Any) -> Any:
    """The data set's subjects, unloaded, with None for each that it cannot show that way."""
    if isinstance(dataset, Subset):
        subjects = listed_subjects(dataset.dataset)
        return [subjects[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [subject for part in dataset.datasets for subject in listed_subjects(part)]
    return dataset.dry_iter() if hasattr(dataset, "dry_iter") else [None] * len(dataset)


def rank_and_world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def share_length(counts: NDArray[np.int64], world: int) -> int:
    return -(-int(counts.sum()) // world)


def share(
    counts: NDArray[np.int64], order: NDArray[np.int64], rank: int, world: int
) -> list[tuple[int, int]]:
    """Return this rank's (subject, patches) pairs.

    All patches are laid end to end in `order` and cut into equal runs. A subject at a cut is split
    between two ranks, so fewer than `world` patches are added to even out the last run.
    """
    length = share_length(counts, world)
    taken = counts[order]
    taken[np.flatnonzero(taken)[-1]] += length * world - taken.sum()
    edges = np.concatenate([[0], np.cumsum(taken)]).clip(rank * length, (rank + 1) * length)
    return [(int(i), int(n)) for i, n in zip(order, np.diff(edges), strict=True) if n]
