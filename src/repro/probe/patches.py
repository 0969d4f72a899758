"""What to wrap in each library. `PATCHES` maps a module's name to the function that wraps it."""

from __future__ import annotations

from collections.abc import Iterator
from time import monotonic_ns, process_time_ns
from typing import Any, Callable

from . import augmenters, monitor
from .events import emit, flush, harmless, replacing
from .fetches import Maker
from .identity import identify, known, remember
from .loaders import batches_of, current, next_batch, serving, start_epoch, worker_pids
from .stages import name_of, staged

COLLATE, SEND, RECEIVE = "collate", "send to trainer", "receive from worker"


def _dataloader(module: Any) -> None:
    begin, take = module.DataLoader.__iter__, module._BaseDataLoaderIter.__next__

    @replacing(begin)
    def __iter__(self: Any) -> Any:
        # SharedBatchLoader runs each epoch on a new view of itself.
        is_view = type(self).__module__.startswith("repro.remedies.shared_loader")
        owner = vars(self).get("loader") if is_view else None
        record, iterator = start_epoch(self, lambda: begin(self), "view" * is_view, owner)
        remember(iterator, record)
        return iterator

    @replacing(take)
    def __next__(self: Any) -> Any:
        record = known(self)
        return next_batch(record, take, self) if record else take(self)

    __iter__.probed = True
    module.DataLoader.__iter__, module._BaseDataLoaderIter.__next__ = __iter__, __next__


def _timed_fetch(fetch: Callable[..., Any]) -> Any:
    @replacing(fetch)
    def timed(self: Any, index: Any) -> Any:
        maker = vars(self).get("_probe")
        return maker.fetch(fetch, self, index, index=index) if maker else fetch(self, index)

    return timed


def _fetchers(module: Any) -> None:
    create = module._BaseDatasetFetcher.__init__

    @replacing(create)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        self._probe = Maker(self.dataset, self.collate_fn)
        self.collate_fn = staged(self.collate_fn, COLLATE)

    module._BaseDatasetFetcher.__init__ = __init__
    for fetcher in (module._MapDatasetFetcher, module._IterableDatasetFetcher):
        fetcher.fetch = _timed_fetch(fetcher.fetch)


def _worker(module: Any) -> None:
    loop = module._worker_loop

    @replacing(loop)
    def _worker_loop(*args: Any, **kwargs: Any) -> Any:
        # It may hang before its first fetch.
        monitor.progress(monotonic_ns())
        return loop(*args, **kwargs)

    module._worker_loop = _worker_loop


def _autograd(module: Any) -> None:
    # Every backward pass calls this first, and it is off the stack while the pass runs.
    prepare = module._make_grads

    @replacing(prepare)
    def _make_grads(*args: Any, **kwargs: Any) -> Any:
        current.backwards += 1
        return prepare(*args, **kwargs)

    module._make_grads = _make_grads


def _queues(module: Any) -> None:
    pickler = module._ForkingPickler
    pickler.dumps = classmethod(staged(pickler.dumps.__func__, SEND))
    pickler.loads = staticmethod(staged(pickler.loads, RECEIVE))


def _exits(module: Any) -> None:
    """Only its parent learns how a worker ended."""
    poll, send = module.Popen.poll, vars(module.Popen).get("_send_signal")

    @replacing(poll)
    def polled(self: Any, *args: Any, **kwargs: Any) -> Any:
        was_running = self.returncode is None
        code = poll(self, *args, **kwargs)
        if code and was_running and code != vars(self).get("_probe_asked"):
            emit("exit", self.pid, monotonic_ns(), code)
            flush()
        return code

    @replacing(send)
    def sent(self: Any, number: int) -> Any:
        self._probe_asked = -number
        return send(self, number)

    module.Popen.poll = polled
    if send:
        module.Popen._send_signal = sent


def _thread_loader(module: Any) -> None:
    """The trainer waits on a buffer, which a thread fills from an inner loader."""
    begin = module.ThreadDataLoader.__iter__

    @replacing(begin)
    def __iter__(self: Any) -> Iterator[Any]:
        owner = vars(self).get("loader")
        return batches_of(lambda: start_epoch(self, lambda: begin(self), "buffer", owner))

    __iter__.probed = True
    module.ThreadDataLoader.__iter__ = __iter__


def _torchio_queue(module: Any) -> None:
    fill = module.Queue._fill

    @replacing(fill)
    def _fill(self: Any) -> None:
        cpu_ns, start_ns = process_time_ns(), monotonic_ns()
        fill(self)
        emit("refill", serving(), monotonic_ns() - start_ns, process_time_ns() - cpu_ns)

    module.Queue._fill = _fill


@harmless
def _introduce_crew(queue: Any, crew: Any) -> None:
    number = identify(queue, "crew")[0].number
    settings = {
        "name": "PatchQueue",
        "library": "repro",
        "dataset": name_of(queue.subjects_dataset),
        "workers": len(crew.workers),
        "persistent": crew.persistent,
    }
    emit("settings", number, {**settings, "inner": True, "parent": serving()})
    emit("workers", number, [p for one in crew.workers for p in worker_pids(one.messages) or ()])


def _patch_queue(module: Any) -> None:
    """Its workers belong to no DataLoader that anyone iterates."""
    source = module.PatchQueue._source

    @replacing(source)
    def _source(self: Any, *args: Any) -> Any:
        refill = source(self, *args)
        _introduce_crew(self, getattr(refill, "_crew", None))
        return refill

    module.PatchQueue._source = _source


def _stage(path: str, name: str | None = None) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        owner_name, _, attribute = path.rpartition(".")
        owner = getattr(module, owner_name) if owner_name else module
        setattr(owner, attribute, staged(getattr(owner, attribute), name))

    return patch


PATCHES: dict[str, Callable[[Any], None]] = {
    "torch.autograd": _autograd,
    "torch.utils.data.dataloader": _dataloader,
    "torch.utils.data._utils.fetch": _fetchers,
    "torch.utils.data._utils.worker": _worker,
    "multiprocessing.queues": _queues,
    "multiprocessing.popen_fork": _exits,
    "multiprocessing.popen_forkserver": _exits,
    "monai.data.thread_buffer": _thread_loader,
    "monai.transforms.transform": _stage("_apply_transform"),
    "torchio.transforms.transform": _stage("Transform.__call__"),
    "torchio.data.image": _stage("Image.load", "Image.load"),
    "torchio.data.queue": _torchio_queue,
    "batchgeneratorsv2.transforms.base.basic_transform": _stage("BasicTransform.__call__"),
    "repro.remedies.patch_queue.dataset": _patch_queue,
    **augmenters.PATCHES,
}
