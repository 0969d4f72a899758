"""Time the making of one batch, wherever that happens, and now and then look closer."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections import Counter
from time import monotonic_ns, process_time_ns, thread_time_ns
from types import FrameType
from typing import Any, Callable

from . import monitor
from .draws import FETCHES, Draws
from .events import Budget, after_fork, emit, harmless
from .loaders import current, serving
from .places import frames_from, spot
from .stages import gathered, open_stages
from .state import report_state

_DRAW_EPOCHS = 6
# Python's usual 5 ms would shift the samples towards calls that release the interpreter's lock.
_SWITCH_S = 0.001
_closer = Budget(0.002)
# The epochs begun in this process for each loader. A forked worker starts at its loader's count.
_epochs: Counter[int | None] = Counter()


@after_fork
def _forget_parent() -> None:
    _closer.due_ns = 0
    _epochs.clear()


@functools.cache
@harmless
def _mallinfo() -> Callable[[], Any]:
    import ctypes

    class Info(ctypes.Structure):
        _fields_ = (("sizes", ctypes.c_size_t * 10),)

    function = ctypes.PyDLL(None)["mallinfo2"]
    function.restype = Info
    return function


def _allocated_bytes() -> int | None:
    """What glibc has handed out, from its heap and as maps: every library's arrays."""
    mallinfo = _mallinfo()
    sizes = mallinfo().sizes if mallinfo else None
    return (sizes[4] + sizes[7] or None) if sizes else None


def _second_number(path: str) -> int:
    file = os.open(path, os.O_RDONLY)
    try:
        return int(os.read(file, 128).split()[1])
    finally:
        os.close(file)


def _preemptions() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


_COUNTERS = (
    thread_time_ns,
    harmless(lambda: _second_number("/proc/thread-self/schedstat")),
    harmless(_preemptions),
    harmless(lambda: _second_number("/proc/thread-self/io")),
)


class _Fetch:
    """A fetch in progress. The monitor's thread calls `sample`."""

    def __init__(self, frame: FrameType, outer: _Fetch | None) -> None:
        self.frame: FrameType | None = frame
        self.outer, self.stages = outer, open_stages()
        self.spots: dict[Any, list[int]] = {}
        self.before: list[int | None] = []
        self.base_bytes: int | None = None
        self.peak_bytes: int | None = None

    def sample(self, frame: FrameType, weight_ns: int) -> None:
        stages = {stage.frame: stage.name for stage in self.stages[:]}
        if (top := self.frame) is not None:
            total = self.spots.setdefault(spot(frames_from(frame, top), stages), [0, 0])
            total[:] = total[0] + 1, total[1] + weight_ns
            start_ns = monotonic_ns()
            # It may borrow from later fetches, so that this one's peak is whole.
            if self.base_bytes and _closer.due_ns < start_ns + 2_000_000_000:
                added = (_allocated_bytes() or 0) - self.base_bytes
                self.peak_bytes = max(self.peak_bytes or 0, added)
                _closer.spend(start_ns)
        if self.outer:
            self.outer.sample(frame, weight_ns)

    @harmless
    def look(self) -> None:
        start_ns = monotonic_ns()
        self.base_bytes = _allocated_bytes()
        self.before = [read() for read in _COUNTERS]
        _closer.spend(start_ns)

    @harmless
    def counted(self) -> list[int | None]:
        start_ns = monotonic_ns()
        pairs = zip(self.before, [read() for read in _COUNTERS])
        _closer.spend(start_ns)
        moved = [None if old is None or new is None else new - old for old, new in pairs]
        return [*moved, self.peak_bytes]


class Maker:
    """One process's fetches in one epoch of a loader. `holders` may hold random generators."""

    def __init__(self, *holders: Any) -> None:
        self._holders, self._count = holders, 0
        self._draws: Draws | None = None

    @harmless
    def _begin(self) -> None:
        holders, self._holders = self._holders, ()
        _epochs[serving()] += 1
        if len(_epochs) < 1000 and current.age + _epochs[serving()] <= _DRAW_EPOCHS:
            self._draws = Draws(*holders)
        # Their imports are not this fetch's doing.
        _mallinfo()
        _COUNTERS[2]()

    def fetch(self, make: Callable[..., Any], *args: Any, index: Any = None) -> Any:
        """Return `make(*args)`, the batch."""
        self._count += 1
        if self._count == 1:
            self._begin()
        draws = self._draws if self._count <= FETCHES else None
        if draws:
            draws.before()
        thread, switch_s = threading.get_ident(), sys.getswitchinterval()
        fetch = _Fetch(sys._getframe(), monitor.fetching.get(thread))
        if (draws and self._count == 2) or monotonic_ns() > _closer.due_ns:
            fetch.look()
        in_main = thread == threading.main_thread().ident
        cpu_ns, start_ns = process_time_ns(), monotonic_ns()
        try:
            monitor.fetching[thread] = fetch
            monitor.progress(start_ns, True)
            if in_main:
                sys.setswitchinterval(_SWITCH_S)
            with gathered() as stages:
                batch = make(*args)
        finally:
            if in_main and abs(sys.getswitchinterval() - _SWITCH_S) < 2e-6:
                # The tenth of a microsecond keeps rounding from wearing the interval down.
                sys.setswitchinterval(switch_s + 1e-7)
            monitor.fetching.pop(thread, None)
            if fetch.outer:
                monitor.fetching[thread] = fetch.outer
            fetch.frame = None
        end_ns, number = monotonic_ns(), serving()
        cpu_ns = process_time_ns() - cpu_ns
        # Only integers: a sampler's other keys may be file names.
        most = 128 if end_ns - start_ns > 20_000_000 else 16
        items = [i for i in (index[:most] if type(index) is list else [index]) if type(i) is int]
        closer = fetch.counted() if fetch.before else None
        work = stages, self._count == 1, closer, list(fetch.spots.items())
        emit("fetch", number, start_ns, end_ns, cpu_ns, items, *work)
        if draws:
            draws.after(number)
        monitor.progress(end_ns, True)
        report_state(end_ns)
        return batch
