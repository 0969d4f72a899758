"""The queue's worker processes, from their start to their end."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..transport.buffers import Mappings
from ..transport.receiving import ReceivingIterator
from .allocator import prepare_heap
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
        self._orders: deque[Job] = deque()
        loader = DataLoader(
            cutter,
            sampler=_for_ever(self._orders),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=1,
            prefetch_factor=1,
            worker_init_fn=_prepare,
            multiprocessing_context=context,
            generator=torch.Generator(),  # or it would draw from the caller's
        )
        self.messages = ReceivingIterator(loader, Mappings())

    def start(self, job: Job) -> None:
        self._orders.append(job)
        next(self.messages)  # Taking the idle worker's empty answer sends the order.

    @property
    def computing(self) -> bool:
        """Whether it is on a core or in line for one. False where only Linux would say."""
        with contextlib.suppress(OSError):
            stat = Path(f"/proc/{self.messages._workers[0].pid}/stat").read_bytes()
            return stat.rpartition(b") ")[2].startswith(b"R")
        return False


class Crew:
    def __init__(
        self, cutter: Cutter, count: int, context: Any, persistent: bool, store: Store
    ) -> None:
        self.budget = cutter.budget
        self.persistent = persistent
        self.store = store
        self.workers: list[Worker] = []
        self._pid = os.getpid()
        try:
            with store.hidden_from_forks():
                for _ in range(count):
                    self.workers.append(Worker(cutter, context))
        except BaseException:
            self.end()
            raise

    def can_serve(self, budget: Budget) -> bool:
        """Whether it is fit for another epoch."""
        ours = bool(self.workers) and self._pid == os.getpid()
        return ours and budget == self.budget and all(w.messages.intact for w in self.workers)

    def interrupt(self) -> None:
        for worker in self.workers:
            worker.messages.interrupt()

    def end(self) -> None:
        self.end_workers()
        self.store = Store()

    def end_workers(self) -> None:
        for worker in self.workers:
            worker.messages.dismiss()
        for worker in self.workers:
            worker.messages.close()
        self.workers = []


def _prepare(_worker_id: int) -> None:
    prepare_heap()
    speed_up_loading()


def _for_ever(orders: deque[Job]) -> Iterator[Job | None]:
    while True:
        yield orders.popleft() if orders else None


def _unchanged(message: Any) -> Any:
    return message
