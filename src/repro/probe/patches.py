"""What to wrap in each library. `PATCHES` maps a module's name to the function that wraps it."""

from __future__ import annotations

import functools
from time import monotonic_ns, process_time_ns
from typing import Any, Callable

from .events import emit
from .loaders import next_batch, number_of, remember, serving, start_epoch
from .stages import gathered, staged
from .state import report_state

COLLATE, SEND, RECEIVE = "collate", "send to trainer", "receive from worker"


def _dataloader(module: Any) -> None:
    begin, take = module.DataLoader.__iter__, module._BaseDataLoaderIter.__next__

    @functools.wraps(begin)
    def __iter__(self: Any) -> Any:
        number, iterator = start_epoch(self, lambda: begin(self))
        remember(iterator, number)
        return iterator

    @functools.wraps(take)
    def __next__(self: Any) -> Any:
        number = number_of(self)
        return take(self) if number is None else next_batch(number, take, self)

    __iter__.probed = True  # type: ignore[attr-defined]
    module.DataLoader.__iter__, module._BaseDataLoaderIter.__next__ = __iter__, __next__


def _timed_fetch(fetch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fetch)
    def timed(self: Any, index: Any) -> Any:
        cpu_ns, start_ns = process_time_ns(), monotonic_ns()
        with gathered() as stages:
            batch = fetch(self, index)
        end_ns = monotonic_ns()
        # Only integers: a sampler's other keys may be file names.
        items = [i for i in (index[:16] if type(index) is list else [index]) if type(i) is int]
        emit("fetch", serving(), start_ns, end_ns, process_time_ns() - cpu_ns, items, stages)
        report_state(end_ns)
        return batch

    return timed


def _fetchers(module: Any) -> None:
    create = module._BaseDatasetFetcher.__init__

    @functools.wraps(create)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        self.collate_fn = staged(self.collate_fn, COLLATE)

    module._BaseDatasetFetcher.__init__ = __init__
    for fetcher in (module._MapDatasetFetcher, module._IterableDatasetFetcher):
        fetcher.fetch = _timed_fetch(fetcher.fetch)


def _queues(module: Any) -> None:
    pickler = module._ForkingPickler
    pickler.dumps = classmethod(staged(pickler.dumps.__func__, SEND))
    pickler.loads = staticmethod(staged(pickler.loads, RECEIVE))


def _stage(path: str, name: str | None = None) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        owner_name, _, attribute = path.rpartition(".")
        owner = getattr(module, owner_name) if owner_name else module
        setattr(owner, attribute, staged(getattr(owner, attribute), name))

    return patch


PATCHES: dict[str, Callable[[Any], None]] = {
    "torch.utils.data.dataloader": _dataloader,
    "torch.utils.data._utils.fetch": _fetchers,
    "multiprocessing.queues": _queues,
    "monai.transforms.transform": _stage("_apply_transform"),
    "torchio.transforms.transform": _stage("Transform.__call__"),
    "torchio.data.image": _stage("Image.load", "Image.load"),
    "batchgeneratorsv2.transforms.base.basic_transform": _stage("BasicTransform.__call__"),
}
