"""Events leave a process as lines of JSON, `[pid, [[kind, ...], ...]]`, appended to one file.

A file never blocks the writer and outlives it. It is opened for each write, so the probe holds no
descriptor, and the reader can rotate it. Times are `time.monotonic_ns()`, shared by all processes.
"""

from __future__ import annotations

import atexit
import errno
import functools
import json
import os
import sys
import threading
from time import monotonic_ns
from typing import Any, Callable, TypeVar

FOLDER_VARIABLE = "REPRO_PROBE"
FILE_NAME = "events"
# Events closer together than this share a write. A killed process loses at most this span.
_GATHER_NS = 20_000_000
# A file this large has lost its reader.
_UNREAD_BYTES = 64 << 20

_T = TypeVar("_T")
_waiting: list[tuple[Any, ...]] = []
_writing = threading.RLock()
_written_ns = 0
_registered_pid = 0


def harmless(function: Callable[..., _T]) -> Callable[..., _T | None]:
    """Make a piece of the probe return None on failure, so that it never fails the training."""

    @functools.wraps(function)
    def guarded(*args: Any) -> _T | None:
        try:
            return function(*args)
        except Exception:
            return None

    return guarded


def hide_frames(error: BaseException) -> None:
    """Take the probe's frames off the top of a traceback, before a bare `raise`."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__package__") == __package__:
        trace = trace.tb_next
    error.__traceback__ = trace


def replacing(original: Any) -> Callable[[Callable[..., Any]], Any]:
    """Give a function the name of the one that it replaces, and keep it out of tracebacks."""

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                hide_frames(error)
                raise

        return timed

    return decorate


class Budget:
    """Spaces out optional work so that it takes no more than `share` of the time."""

    def __init__(self, share: float) -> None:
        self.share, self.due_ns = share, 0

    def spend(self, since_ns: int) -> None:
        now_ns = monotonic_ns()
        self.due_ns = max(self.due_ns, since_ns) + int((now_ns - since_ns) / self.share)


@harmless
def flush() -> None:
    global _written_ns
    _written_ns = monotonic_ns()
    folder = os.environ.get(FOLDER_VARIABLE)
    with _writing:
        # Cutting, unlike swapping lists, loses nothing that another thread appends meanwhile.
        events = _waiting[:]
        del _waiting[: len(events)]
        if not events or not folder:
            return
        line = json.dumps([os.getpid(), events], default=lambda value: None) + "\n"
        try:
            file = os.open(f"{folder}/{FILE_NAME}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            if error.errno == errno.EMFILE:
                _waiting[:0] = events[-100:]
            raise
        try:
            if os.lseek(file, 0, os.SEEK_END) < _UNREAD_BYTES:
                os.write(file, line.encode())
        finally:
            os.close(file)


@harmless
def _flush_at_exit() -> None:
    global _registered_pid
    # multiprocessing's children skip atexit, but run their finalizers.
    _registered_pid = os.getpid()
    sys.modules["multiprocessing.util"].Finalize(None, last_flush, exitpriority=-100)


def emit(*event: Any) -> None:
    _waiting.append(event)
    if monotonic_ns() - _written_ns > _GATHER_NS:
        flush()
    elif _registered_pid != os.getpid() and "multiprocessing.util" in sys.modules:
        _flush_at_exit()


@harmless
def last_flush() -> None:
    flush()
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        # Out of descriptors, and that is the story to tell. An ending process can spare its input.
        os.close(0)
        flush()


def after_fork(function: Callable[[], None]) -> Callable[[], None]:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


@after_fork
def _forget_parent() -> None:
    global _writing
    _writing = threading.RLock()
    _waiting.clear()


atexit.register(last_flush)
