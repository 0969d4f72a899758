"""Time named stages of a batch's making. A stage's time leaves out the stages inside it."""

from __future__ import annotations

import functools
import sys
import threading
from time import monotonic_ns, process_time_ns
from types import FunctionType
from typing import Any, Callable

from .events import after_fork, emit, hide_frames


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[stage] = []
        self.tally: dict[str, list[int]] | None = None


_thread = _Thread()
after_fork(lambda: _Thread.__init__(_thread))


def open_stages() -> list[stage]:
    """This thread's stages in progress, outermost first. The list changes as they do."""
    return _thread.open


class stage:
    """Time the code in `with stage("decode"):`, in the trainer or in a worker.

    CPU time is the whole process's, so that it includes a library's thread pool.
    """

    __slots__ = ("cpu_ns", "frame", "inner_cpu_ns", "inner_ns", "name", "start_ns")

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        self.inner_ns = self.inner_cpu_ns = 0
        self.frame: Any = sys._getframe(1)
        _thread.open.append(self)
        self.cpu_ns, self.start_ns = process_time_ns(), monotonic_ns()

    def __exit__(self, *error: object) -> None:
        wall_ns, cpu_ns = monotonic_ns() - self.start_ns, process_time_ns() - self.cpu_ns
        stack, tally, self.frame = _thread.open, _thread.tally, None
        if self in stack:  # Not in a child that was forked inside this stage.
            stack.remove(self)
        if stack:
            stack[-1].inner_ns += wall_ns
            stack[-1].inner_cpu_ns += cpu_ns
        own = [1, wall_ns - self.inner_ns, cpu_ns - self.inner_cpu_ns]
        if tally is None:
            emit("stages", None, {self.name: own})
        elif self.name in tally:
            total = tally[self.name]
            total[:] = total[0] + 1, total[1] + own[1], total[2] + own[2]
        else:
            tally[self.name] = own


class gathered:
    """Gather the stages that end inside this block, as `{name: [calls, wall_ns, cpu_ns]}`."""

    __slots__ = ("outer",)

    def __enter__(self) -> dict[str, list[int]]:
        self.outer, _thread.tally = _thread.tally, {}
        return _thread.tally

    def __exit__(self, *error: object) -> None:
        _thread.tally = self.outer


def name_of(thing: Any) -> str:
    """A function's or a class's name, or that of an instance's class. Never a repr: no data."""
    if isinstance(thing, functools.partial):
        return name_of(thing.func)
    if isinstance(thing, type) or type(thing).__name__.endswith(("function", "method")):
        return str(getattr(thing, "__name__", "function"))
    return type(thing).__name__


def staged(function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """`function` timed as a stage, by default named after its first argument."""

    def timed(*args: Any, **kwargs: Any) -> Any:
        try:
            with stage(name or name_of(args[0] if args else function)):
                return function(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    # Looking up a callable object's name would run the user's `__getattr__`.
    return functools.wraps(function)(timed) if type(function) is FunctionType else timed
