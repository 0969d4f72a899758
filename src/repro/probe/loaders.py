"""Time a loader from the consumer's side: each epoch's start, and the wait for each batch."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from time import monotonic_ns
from typing import Any, Callable

from .events import emit, flush, harmless
from .stages import gathered, name_of
from .state import report_state


class _Thread(threading.local):
    serving: int | None = None


_thread = _Thread()
_numbers = itertools.count()
# Kept beside the loaders, not on them, so that they pickle and copy as before.
_known: dict[int, int] = {}


def _forget_parent() -> None:
    _known.clear()
    _thread.serving = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


def number_of(thing: object) -> int | None:
    """The loader number given to a loader or to its iterator."""
    return _known.get(id(thing))


@harmless
def remember(thing: object, number: int) -> None:
    if id(thing) not in _known:
        weakref.finalize(thing, _known.pop, id(thing), None).atexit = False
    _known[id(thing)] = number


def serving() -> int | None:
    """The loader that this thread is waiting on."""
    return _thread.serving


@harmless
def _settings(loader: Any) -> dict[str, Any]:
    own = getattr(loader, "__dict__", {})
    context = own.get("_DataLoader__multiprocessing_context") or sys.modules.get("multiprocessing")
    return {
        "name": type(loader).__name__,
        "library": type(loader).__module__.partition(".")[0],
        "dataset": name_of(own["dataset"]) if "dataset" in own else None,
        "workers": own.get("num_workers", own.get("num_processes")),
        "batch_size": own.get("batch_size"),
        "prefetch": own.get("prefetch_factor"),
        "persistent": own.get("persistent_workers"),
        "pin_memory": own.get("pin_memory"),
        "start_method": context.get_start_method(allow_none=True) if context else None,
    }


def arrays(batch: Any, depth: int = 4) -> Iterator[Any]:
    """The tensors and arrays in a batch, found without running any of its own methods."""
    if hasattr(type(batch), "shape"):
        yield batch
    elif depth and isinstance(batch, (dict, list, tuple)):
        for item in dict.values(batch) if isinstance(batch, dict) else batch:
            yield from arrays(item, depth - 1)


@harmless
def _samples(batch: Any) -> int:
    return int(next((shape[0] for array in arrays(batch) for shape in [array.shape] if shape), 1))


@harmless
def _bytes(batch: Any) -> int:
    return sum(array.nbytes for array in arrays(batch))


def start_epoch(loader: Any, start: Callable[[], Any]) -> tuple[int, Any]:
    """Call `start()`, which makes `loader`'s iterator. Return the loader's number and that."""
    number, outer = number_of(loader), _thread.serving
    is_new = number is None
    if number is None:
        number = next(_numbers)
        remember(loader, number)
    _thread.serving, start_ns = number, monotonic_ns()
    try:
        iterator = start()
    finally:
        _thread.serving = outer
    end_ns = monotonic_ns()
    if is_new:
        inner = outer is not None or threading.current_thread() is not threading.main_thread()
        emit("loader", number, outer, inner, _settings(loader))
    emit("epoch", number, start_ns, end_ns, _worker_pids(iterator))
    flush()
    _fresh.add(number)
    return number, iterator


_fresh: set[int] = set()


@harmless
def _worker_pids(iterator: Any) -> list[int]:
    own = getattr(iterator, "__dict__", {})
    return [worker.pid for worker in own.get("_workers") or own.get("_processes") or ()]


def next_batch(number: int, take: Callable[[Any], Any], iterator: Any) -> Any:
    """Call `take(iterator)`, which returns loader `number`'s next batch, and emit the wait."""
    outer, _thread.serving = _thread.serving, number
    asked_ns = monotonic_ns()
    try:
        with gathered() as stages:
            batch = take(iterator)
    except BaseException:
        emit("end", number, asked_ns, monotonic_ns())
        flush()
        raise
    finally:
        _thread.serving = outer
    got_ns = monotonic_ns()
    if stages:
        emit("stages", number, stages)
    if number in _fresh:
        _fresh.discard(number)
        emit("size", number, _bytes(batch))
    report_state(got_ns)
    emit("batch", number, asked_ns, got_ns, _samples(batch))
    return batch


class watched:
    """Any iterable of batches, timed as the probe times the loaders that it knows."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if getattr(type(self.batches).__iter__, "probed", False):
            yield from self.batches
            return
        number, iterator = start_epoch(self, lambda: iter(self.batches))
        emit("settings", number, _settings(self.batches))
        emit("workers", number, _worker_pids(self.batches))
        while True:
            try:
                yield next_batch(number, next, iterator)
            except StopIteration:
                return
