"""Number the loaders. One that a script builds anew, each epoch or subject, keeps its number."""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections import deque
from typing import Any, Callable

from .events import after_fork, harmless
from .facts import library_file
from .places import frames_from
from .stages import name_of

_Ref = Callable[[], Any]
_CONTEXT = "_DataLoader__multiprocessing_context"
_numbers = itertools.count()


def reference(thing: object) -> _Ref:
    with contextlib.suppress(TypeError):
        return weakref.ref(thing)
    return lambda: None


class Known:
    """What is kept of a loader: beside it, not on it, so that it pickles and copies as before."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.instances = self.epochs = self.backwards = 0
        self.parent: int | None = None
        self.settings: Any = None
        self.site: Any = None
        self.maker: Any = None
        self.loader = self.dataset = self.iterator = reference(None)
        self.ended, self.fresh = True, False


_known: dict[tuple[int, str], Known] = {}
_recent: deque[Known] = deque(maxlen=32)


@after_fork
def _forget_parent() -> None:
    _known.clear()
    _recent.clear()


def known(thing: object, role: str = "") -> Known | None:
    """The record of a loader or of its iterator. An object may have one for each `role`."""
    return _known.get((id(thing), role))


@harmless
def remember(thing: object, record: Known, role: str = "") -> None:
    if (id(thing), role) not in _known:
        weakref.finalize(thing, _known.pop, (id(thing), role), None).atexit = False
    _known[id(thing), role] = record


def _shuffles(sampler: Any) -> bool | None:
    for _ in range(3):
        name, own = type(sampler).__name__, getattr(sampler, "__dict__", {})
        if isinstance(own.get("shuffle"), bool):
            return bool(own["shuffle"])
        if "Random" in name or name == "SequentialSampler":
            return "Random" in name
        sampler = own.get("sampler")
    return None


def _dataset(loader: Any) -> Any:
    own = getattr(loader, "__dict__", {})
    if "dataset" not in own and "transform" in own:  # batchgenerators
        return own.get("generator", own.get("data_loader"))
    return own.get("dataset", own.get("subjects_dataset"))


@harmless
def settings(loader: Any) -> dict[str, Any]:
    own, dataset = getattr(loader, "__dict__", {}), _dataset(loader)
    context = own.get(_CONTEXT) or sys.modules.get("multiprocessing")
    shared = type(loader).__module__.startswith("repro.remedies.shared_loader")
    return {
        "name": "SharedBatchLoader" if shared else type(loader).__name__,
        "library": type(loader).__module__.partition(".")[0],
        "dataset": None if dataset is None else name_of(dataset),
        "workers": own.get("num_workers", own.get("num_processes")),
        "batch_size": own.get("batch_size"),
        "prefetch": own.get("prefetch_factor"),
        "persistent": own.get("persistent_workers"),
        "pin_memory": own.get("pin_memory"),
        "shuffle": _shuffles(own.get("batch_sampler", own.get("sampler"))),
        "start_method": context.get_start_method(allow_none=True) if context else None,
    }


def _site() -> list[tuple[Any, int]]:
    """Where the user's code is asking from."""
    # Not from this frame, which would then hold itself, and the loader with it.
    frames = frames_from(sys._getframe(1))
    return [(f.f_code, f.f_lineno) for f in frames if not library_file(f.f_code.co_filename)]


@harmless
def _successor(loader: Any) -> Known:
    # The default start method has no name until the first workers have started.
    context = getattr(loader, "__dict__", {}).get(_CONTEXT)
    made = {**(settings(loader) or {}), "start_method": type(context)}
    dataset, site = _dataset(loader), _site()
    idle = [old for old in _recent if old.ended or old.iterator() is None]
    alike = [old for old in idle if old.settings == made]
    same_data = (old for old in alike if dataset is not None and old.dataset() is dataset)
    same_site = (old for old in alike if old.site == site and old.loader() is None)
    record = next(itertools.chain(same_data, same_site), None) or Known()
    record.settings, record.site = made, site
    record.loader, record.dataset = reference(loader), reference(dataset)
    if record in _recent:
        _recent.remove(record)
    _recent.append(record)
    return record


def identify(loader: Any, role: str = "") -> tuple[Known, bool]:
    """A loader's record, and whether this object is new to the probe."""
    if record := known(loader, role):
        return record, False
    record = (None if role else _successor(loader)) or Known()
    record.instances += 1
    remember(loader, record, role)
    return record, True
