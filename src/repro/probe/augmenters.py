"""batchgenerators: its loaders are their own iterators, and many never end."""

from __future__ import annotations

import functools
import threading
from time import monotonic_ns
from typing import Any, Callable

from . import monitor
from .events import emit, replacing
from .fetches import Maker
from .identity import identify, known, settings
from .loaders import next_batch, start_epoch, worker_pids


class _Source:
    """In a worker, a data loader and its transform as one timed fetch."""

    def __init__(self, loader: Any, transform: Any) -> None:
        self._loader, self._transform, self._maker = loader, transform, Maker(loader, transform)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def _make(self) -> Any:
        item = next(self._loader)
        return item if self._transform is None else self._transform(**item)

    @replacing(_make)
    def __next__(self) -> Any:
        return self._maker.fetch(self._make)


def _time_next(kind: Any, makes: bool) -> None:
    """With `makes`, the batch is made in the call rather than received from a worker."""
    take = kind.__next__

    @replacing(take)
    def __next__(self: Any) -> Any:
        if makes and threading.get_ident() in monitor.fetching:
            return take(self)
        record = known(self)
        if not record or record.ended:
            record = start_epoch(self, lambda: self)[0]
            record.maker = Maker(self) if makes else None
        if record.maker:
            return next_batch(record, functools.partial(record.maker.fetch, take), self)
        return next_batch(record, take, self)

    kind.__next__ = __next__
    if "__iter__" in vars(kind):
        kind.__iter__.probed = True


def _with_workers(name: str) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        kind, produce = getattr(module, name), module.producer
        start = kind._start

        @replacing(produce)
        def producer(queue: Any, loader: Any, transform: Any, *args: Any, **kwargs: Any) -> Any:
            monitor.progress(monotonic_ns())
            return produce(queue, _Source(loader, transform), None, *args, **kwargs)

        @replacing(start)
        def _start(self: Any) -> None:
            start(self)
            record = identify(self)[0]
            emit("settings", record.number, {**(settings(self) or {}), "persistent": True})
            emit("workers", record.number, worker_pids(self))

        module.producer, kind._start = producer, _start
        _time_next(kind, makes=False)

    return patch


def _in_process(*names: str) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        for name in names:
            _time_next(getattr(module, name), makes=True)

    return patch


_FOLDER = "batchgenerators.dataloading"
PATCHES = {
    f"{_FOLDER}.multi_threaded_augmenter": _with_workers("MultiThreadedAugmenter"),
    f"{_FOLDER}.nondet_multi_threaded_augmenter": _with_workers("NonDetMultiThreadedAugmenter"),
    f"{_FOLDER}.single_threaded_augmenter": _in_process("SingleThreadedAugmenter"),
    f"{_FOLDER}.data_loader": _in_process("SlimDataLoaderBase"),
}
