"""Time a loader from the consumer's side: each epoch's start, and the wait for each batch."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterable, Iterator
from time import monotonic_ns, process_time_ns
from typing import Any, Callable

from . import facts, monitor
from .events import after_fork, emit, flush, harmless, hide_frames
from .identity import Known, identify, known, reference, settings
from .stages import gathered
from .state import find_native_pools, rank, report_state


class _Thread(threading.local):
    serving: Known | None = None


class _Process:
    backwards = 0
    introduced = False
    # In a forked worker, how many epochs its loader had begun before.
    age = 0


_thread, current = _Thread(), _Process()


@after_fork
def _forget_parent() -> None:
    current.age = _thread.serving.epochs if _thread.serving else 0
    monitor.follow_on(current.age)
    _thread.serving = None


def serving() -> int | None:
    """The number of the loader that this thread is waiting on."""
    record = _thread.serving
    return record.number if record else None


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


def _count_tensors(batch: Any, tensor: type) -> int:
    """With those in a tensor's attributes, where MONAI keeps dozens. A long list is cut short."""
    seen: set[int] = set()
    waiting, count = [batch], 0
    while waiting and len(seen) < 20_000:
        item = waiting.pop()
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, tensor):
                count, item = count + 1, vars(item)
            if isinstance(item, (dict, list, tuple)):
                inside = dict.values(item) if isinstance(item, dict) else item
                waiting.extend(itertools.islice(inside, 2000))
    return count


@harmless
def _first_batch(batch: Any) -> dict[str, Any]:
    torch = sys.modules.get("torch")
    return {
        "batch_bytes": sum(int(getattr(array, "nbytes", 0)) for array in arrays(batch)),
        "batch_tensors": torch and _count_tensors(batch, torch.Tensor),
        "grad_enabled": torch and torch.is_grad_enabled(),
    }


@harmless
def _introduce_process() -> None:
    current.introduced = True
    find_native_pools()
    emit("python", sys.version.split()[0])
    emit("versions", facts.versions())


@harmless
def worker_pids(iterator: Any) -> list[int]:
    own = getattr(iterator, "__dict__", {})
    workers = own.get("_workers") or own.get("_processes") or ()
    return [worker.pid for worker in workers if not isinstance(worker, threading.Thread)]


@harmless
def _introduce(record: Known, loader: Any) -> None:
    in_thread = threading.current_thread() is not threading.main_thread()
    record.parent = serving()
    inner = record.parent is not None or in_thread or threading.get_ident() in monitor.fetching
    more = {"parent": record.parent, "inner": inner, "instances": record.instances, "rank": rank()}
    emit("settings", record.number, {**(settings(loader) or {}), **more})


def _serve(record: Known, asked_ns: int, call: Callable[..., Any], *args: Any) -> Any:
    """Return `call(*args)`, for which this thread waits on a loader."""
    outer, thread = _thread.serving, threading.get_ident()
    try:
        _thread.serving = record
        if not outer:
            monitor.waiting[thread] = record.number, asked_ns
        monitor.progress(asked_ns)
        return call(*args)
    except BaseException as error:
        exhausted = isinstance(error, StopIteration)
        record.ended = record.ended or exhausted
        emit("end", record.number, asked_ns, monotonic_ns(), exhausted)
        flush()
        raise
    finally:
        _thread.serving = outer
        if not outer:
            monitor.waiting.pop(thread, None)


def start_epoch(
    loader: Any, start: Callable[[], Any], role: str = "", owner: Any = None
) -> tuple[Known, Any]:
    """Call `start()`, which makes `loader`'s iterator. Return the loader's record and that.

    `owner` is the object to know it by, if `loader` itself does not last.
    """
    if not current.introduced:
        _introduce_process()
    record, is_new = identify(loader if owner is None else owner, role)
    if not record.epochs:
        _introduce(record, loader)  # In case it hangs or fails while it starts.
    start_ns = monotonic_ns()
    iterator = _serve(record, start_ns, start)
    end_ns = monotonic_ns()
    if is_new or not record.epochs:
        _introduce(record, loader)
    record.epochs += 1
    record.ended, record.fresh, record.iterator = False, True, reference(iterator)
    emit("epoch", record.number, start_ns, end_ns, worker_pids(iterator), iterator is loader)
    if record.epochs < 10:
        flush()
    return record, iterator


def next_batch(record: Known, take: Callable[[Any], Any], iterator: Any) -> Any:
    """Call `take(iterator)`, which returns a loader's next batch, and emit the wait."""
    number, outer = record.number, _thread.serving
    if outer and record.parent is None and outer is not record:
        # TorchIO's Queue starts its loader of subjects before any loader asks it for a patch.
        record.parent = outer.number
        emit("settings", number, {"parent": outer.number, "inner": True})
    trained = current.backwards != record.backwards if current.backwards else None
    asked_cpu_ns, asked_ns = process_time_ns(), monotonic_ns()
    with gathered() as stages:
        batch = _serve(record, asked_ns, take, iterator)
    got_ns = monotonic_ns()
    record.backwards = current.backwards
    if stages:
        emit("stages", number, stages)
    if record.fresh:
        record.fresh = False
        emit("settings", number, _first_batch(batch))
    monitor.progress(got_ns)
    report_state(got_ns)
    cpu_ns = asked_cpu_ns, process_time_ns()
    emit("batch", number, asked_ns, got_ns, _samples(batch), cpu_ns, trained)
    return batch


def batches_of(start: Callable[[], tuple[Known, Any]]) -> Iterator[Any]:
    """An epoch's batches. `start` is called when the first is asked for."""
    try:
        record, iterator = start()
        while True:
            yield next_batch(record, next, iterator)
    except StopIteration:
        return
    except BaseException as error:
        hide_frames(error)
        raise


class watched:
    """Any iterable of batches, timed as the probe times the loaders that it knows."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if getattr(type(self.batches).__iter__, "probed", False):
            if endless := known(self.batches):
                endless.ended = True  # A loader that is its own iterator starts an epoch here.
            yield from self.batches
            return
        record, iterator = start_epoch(self, lambda: iter(self.batches), "watched")
        emit("settings", record.number, settings(self.batches))
        emit("workers", record.number, worker_pids(self.batches))
        yield from batches_of(lambda: (record, iterator))
