"""The queue's worker processes, from their start to their end."""

import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..transport.buffers import Mappings
from ..transport.receiving import ReceivingIterator
from .budget import Budget
from .cutting import Cutter
from .loading import speed_up_loading
from .plan import Job
from .storage import Store


class Worker:
    """A DataLoader with one process.

    One loader for all would ask them in turn, so they would all run out of patches, and stop to
    load, at the same moment.
    """

    def __init__(self, cutter: Cutter, context: Any) -> None:
        self.orders: deque[list[Job]] = deque()
        self.subjects_left = 0
        loader = DataLoader(
            cutter,
            sampler=_for_ever(self.orders),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=1,
            prefetch_factor=1,
            worker_init_fn=speed_up_loading,
            multiprocessing_context=context,
            generator=torch.Generator(),  # or it would draw from the caller's
        )
        self.messages = ReceivingIterator(loader, Mappings())


class Crew:
    def __init__(self, cutter: Cutter, count: int, context: Any, persistent: bool) -> None:
        self.budget = cutter.budget
        self.persistent = persistent
        self.store = Store()
        self.workers: list[Worker] = []
        self._pid = os.getpid()
        try:
            for _ in range(count):
                self.workers.append(Worker(cutter, context))
        except BaseException:
            self.end()
            raise

    def can_serve(self, budget: Budget) -> bool:
        """Whether it is fit for another epoch."""
        ours = self._pid == os.getpid()
        return ours and budget == self.budget and all(w.messages.intact for w in self.workers)

    def start_epoch(self, jobs: list[Job]) -> list[Worker]:
        """Deal out the jobs, and return the workers that got any."""
        busy = self.workers[: len(jobs)]
        for i, worker in enumerate(busy):
            own = jobs[i :: len(busy)]
            worker.subjects_left = len(own)
            worker.orders.append(own)
            next(worker.messages)  # Taking the idle worker's empty answer sends the order.
        return busy

    def interrupt(self) -> None:
        for worker in self.workers:
            worker.messages.interrupt()

    def end(self) -> None:
        for worker in self.workers:
            worker.messages.dismiss()
        for worker in self.workers:
            worker.messages.close()
        self.workers = []
        self.store = Store()


def _for_ever(orders: deque[list[Job]]) -> Iterator[list[Job] | None]:
    while True:
        yield orders.popleft() if orders else None


def _unchanged(message: Any) -> Any:
    return message
