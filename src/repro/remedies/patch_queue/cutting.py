"""The workers' side: load one subject, cut its patches, and send them a few at a time."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from ..transport.buffers import Pool, Ticket
from ..transport.parts import Part, split
from .budget import Budget
from .plan import Job
from .storage import Stored


class Cut(NamedTuple):
    """A patch without its voxels, and how many of the message's parts are its own."""

    skeleton: bytes
    parts: int
    voxel_bytes: int


class Message(NamedTuple):
    cuts: list[Cut]
    ticket: Ticket
    ends_subject: bool


class Cutter(Dataset[Message | None]):
    """Indexed by orders: a job starts a subject, and None asks for the next message."""

    def __init__(self, dataset: Any, sampler: Any, budget: Budget) -> None:
        self.dataset = dataset
        self.sampler = sampler
        self.budget = budget
        self._pool = Pool()
        self._messages: Iterator[Message | None] = iter(())

    def __getitem__(self, job: Job | None) -> Message | None:
        if job is not None:
            self._messages = self._send(job)
        return next(self._messages, None)

    def _send(self, job: Job) -> Iterator[Message | None]:
        cuts: list[Cut] = []
        parts: list[Part] = []
        filled_bytes = 0
        for left, cut in self._cut(job, parts):
            cuts.append(cut)
            size_bytes = len(cut.skeleton) + cut.voxel_bytes
            filled_bytes += size_bytes
            if not left or filled_bytes + size_bytes > self.budget.message_bytes:
                ticket = self._pool.send(parts)
                parts.clear()
                yield Message(cuts, ticket, ends_subject=not left)
                cuts, filled_bytes = [], 0
                if left:
                    # DataLoader asks for the next item as soon as this one arrives. An empty
                    # one holds the worker back until its buffer is free, so one buffer does.
                    yield None

    def in_this_process(self, jobs: list[Job]) -> Iterator[Stored]:
        """Yield each patch, leaving the caller's random numbers alone."""
        for job in jobs:
            parts: list[Part] = []
            cuts = self._cut(job, parts)
            state = _random_state()
            for _ in range(job.patches):
                with _random_state_restored():
                    _set_random_state(state)
                    _, cut = next(cuts)
                    state = _random_state()
                self.budget.check(cut.voxel_bytes)
                copies = [np.empty(part.array.nbytes, np.uint8) for part in parts]
                for copy in copies:
                    parts.pop(0).write(copy)
                yield Stored(cut.skeleton, copies)

    def _cut(self, job: Job, parts: list[Part]) -> Iterator[tuple[int, Cut]]:
        """Yield how many patches are left, and each cut. Its voxels are added to `parts`."""
        # Seeded by the job, so a patch does not depend on which worker cuts it.
        random.seed(job.seed)
        np.random.seed(divmod(job.seed, 2**32))
        torch.default_generator.manual_seed(job.seed)
        patches = iter(self.sampler(self.dataset[job.subject]))
        for left in reversed(range(job.patches)):
            yield left, _take_apart(next(patches, None), job, parts)


def _take_apart(patch: Any, job: Job, parts: list[Part]) -> Cut:
    if patch is None:
        raise ValueError(
            f"The sampler ran out before giving {job.patches} patches of subject {job.subject}. "
            "Lower samples_per_volume, or use a random sampler."
        )
    voxel_bytes = sum(image.data.nbytes for image in patch.get_images(intensity_only=False))
    skeleton, own = split(patch, stored=True)
    parts.extend(own)
    return Cut(skeleton, len(own), voxel_bytes)


def _random_state() -> Any:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_random_state(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


@contextlib.contextmanager
def _random_state_restored() -> Iterator[None]:
    state = _random_state()
    try:
        yield
    finally:
        _set_random_state(state)
