"""The data set that users see: its settings, its epochs and the shuffling of its patches."""

import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torchio as tio
from torch.utils.data import IterableDataset, get_worker_info

from .budget import Budget
from .crew import Crew
from .cutting import Cutter
from .plan import Job, listed_subjects, rank_and_world, share, share_length
from .refill import Refill
from .storage import Store, Stored


class PatchQueue(IterableDataset[tio.Subject]):
    """Shuffled patches of TorchIO subjects, for `tio.SubjectsLoader(queue, batch_size=...)`.

    Each epoch draws one seed from PyTorch, so `torch.manual_seed` makes a run repeat.

    Args:
        subjects_dataset: A `tio.SubjectsDataset`, or a subset or concatenation of them.
        sampler: A TorchIO patch sampler, such as `tio.UniformSampler(96)`.
        samples_per_volume: Patches from each subject in each epoch. As in `tio.Queue`, a subject's
            own `num_samples` takes its place.
        max_bytes: The most that patches take, queued and in transit. More mixes the subjects
            better, and makes the wait for an epoch's first patch longer. Beyond it, each worker
            holds one subject and the temporaries of its transform and sampler.
        num_workers: Processes that load, transform and cut. With 0 the caller does, and waits.
        shuffle_subjects: With False, subjects are loaded in the data set's order.
        shuffle_patches: With False, a subject's patches come out together.
        persistent_workers: Keep the workers after a whole epoch, which makes
            short epochs faster. They then miss later changes to the data set or its transform.
        multiprocessing_context: How workers start, as in `DataLoader`.
    """

    def __init__(
        self,
        subjects_dataset: Any,
        *,
        sampler: tio.data.PatchSampler,
        samples_per_volume: int,
        max_bytes: int,
        num_workers: int = 0,
        shuffle_subjects: bool = True,
        shuffle_patches: bool = True,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
    ) -> None:
        if isinstance(subjects_dataset, tio.Subject) or not hasattr(subjects_dataset, "__len__"):
            raise TypeError(
                f"subjects_dataset is a {type(subjects_dataset).__name__}. "
                "Pass tio.SubjectsDataset([subject, ...])."
            )
        if not isinstance(sampler, tio.data.PatchSampler):
            raise TypeError(
                f"sampler={sampler!r} is not a patch sampler. Pass one like tio.UniformSampler(96)."
            )
        self.subjects_dataset = subjects_dataset
        self.sampler = sampler
        self.samples_per_volume = _whole("samples_per_volume", samples_per_volume, least=1)
        self.max_bytes = _whole("max_bytes", max_bytes, least=0)
        self.num_workers = _whole("num_workers", num_workers, least=0)
        self.shuffle_subjects = shuffle_subjects
        self.shuffle_patches = shuffle_patches
        self.persistent_workers = persistent_workers
        self.multiprocessing_context = multiprocessing_context
        self._idle_crew: Crew | None = None
        self._epoch = 0
        subjects = listed_subjects(subjects_dataset)
        counts = (getattr(s, "num_samples", self.samples_per_volume) for s in subjects)
        self._counts = np.array([_whole("num_samples", n, least=0) for n in counts], np.int64)
        if not self._counts.any():
            raise ValueError("subjects_dataset has no subject to take patches from.")
        self._check_tight_budget(subjects[0])

    def __len__(self) -> int:
        """Patches in an epoch, on this rank."""
        return share_length(self._counts, rank_and_world()[1])

    def set_epoch(self, epoch: int) -> None:
        """Choose how subjects are dealt to ranks. It advances by itself with each whole epoch."""
        self._epoch = _whole("epoch", epoch, least=0)

    def close(self) -> None:
        """Free what is kept between epochs: the patches' memory, and persistent workers."""
        crew, self._idle_crew = self._idle_crew, None
        if crew:
            crew.end()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_crew": None}

    def __iter__(self) -> Iterator[tio.Subject]:
        if get_worker_info() is not None:
            return _Refusal()
        rank, world = rank_and_world()
        rng = np.random.default_rng([int(torch.randint(2**62, ())), rank])
        order = np.arange(len(self._counts))
        if self.shuffle_subjects and world > 1:
            # The ranks agree on the deal without talking, however each of them was seeded.
            np.random.default_rng(self._epoch).shuffle(order)
        mine = share(self._counts, order, rank, world)
        if self.shuffle_subjects:
            mine = [mine[i] for i in rng.permutation(len(mine))]
        return self._patches([Job(*pair, int(rng.integers(2**63))) for pair in mine], rng)

    def _patches(self, jobs: list[Job], rng: np.random.Generator) -> Iterator[tio.Subject]:
        budget = Budget(self.max_bytes, self.num_workers)
        source = self._source(jobs, budget)
        left = sum(job.patches for job in jobs)
        pool: list[Stored] = []
        pool_bytes = largest_bytes = 0
        try:
            while left:
                while len(pool) < left and self._wants(pool, pool_bytes, largest_bytes, budget):
                    pool.append(source.take())
                    pool_bytes += pool[-1].size_bytes
                    largest_bytes = max(largest_bytes, pool[-1].size_bytes)
                chosen = rng.integers(len(pool))
                pool[chosen], pool[-1] = pool[-1], pool[chosen]
                pool_bytes -= pool[-1].size_bytes
                source.release(pool[-1])
                left -= 1
                if not left:
                    # Now, because Lightning counts batches and never asks past the last one.
                    self._idle_crew = source.finish()
                    self._epoch += 1
                yield pool.pop().open()
        finally:
            pool.clear()
            source.close()

    def _wants(self, pool: list[Stored], held_bytes: int, patch_bytes: int, budget: Budget) -> bool:
        if not self.shuffle_patches:
            return not pool
        return len(pool) < 2 or held_bytes + patch_bytes <= budget.shuffled_bytes(patch_bytes)

    def _source(self, jobs: list[Job], budget: Budget) -> "Refill | _OnDemand":
        cutter = Cutter(self.subjects_dataset, self.sampler, budget)
        if not self.num_workers:
            return _OnDemand(cutter.in_this_process(jobs))
        crew, self._idle_crew = self._idle_crew, None
        if crew is None or not crew.can_serve(budget):
            count = min(self.num_workers, len(jobs))
            store = crew.store if crew else Store()
            crew = Crew(cutter, count, self.multiprocessing_context, self.persistent_workers, store)
        return Refill(crew, jobs, interleave=self.shuffle_patches)

    def _check_tight_budget(self, subject: Any) -> None:
        """Refuse at once where that is likely. Only a real patch shows the types after transforms.

        Every patch is checked again as it arrives, so a roomy budget need not cost a load here.
        """
        images = len(subject.get_images(intensity_only=False)) if subject is not None else 1
        float32_bytes = 4 * images * math.prod(self.sampler.patch_size.tolist())
        budget = Budget(self.max_bytes, self.num_workers)
        if self.max_bytes < budget.minimum_bytes(float32_bytes):
            cutter = Cutter(self.subjects_dataset, self.sampler, budget)
            next(cutter.in_this_process([Job(0, 1, 0)]))


class _OnDemand:
    """`Refill` without workers."""

    def __init__(self, patches: Iterator[Stored]) -> None:
        self.take = patches.__next__

    def release(self, patch: Stored) -> None:
        """There is no thread to tell."""

    def finish(self) -> None:
        """There are no workers to keep."""

    def close(self) -> None:
        self.take = iter(()).__next__


class _Refusal(Iterator[Any]):
    """Raises when read, where DataLoader passes the error on, with persistent workers too."""

    def __next__(self) -> Any:
        raise RuntimeError(
            "PatchQueue has its own workers, and each of the outer loader's would repeat every "
            "patch. Give num_workers to PatchQueue, and leave the loader at num_workers=0."
        )


def _whole(name: str, value: Any, *, least: int) -> int:
    """Accepts 2e9, which is how people write a budget."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}={value!r} is not a number. Pass a whole number.")
    if not (float(value).is_integer() and float(value) >= least):
        raise ValueError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(float(value))
