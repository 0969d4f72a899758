"""Events leave a process as lines of JSON, `[pid, [[kind, ...], ...]]`, appended to one file.

A file never blocks the writer and outlives it. It is opened for each write, so the probe holds no
descriptor, and the reader can rotate it. Times are `time.monotonic_ns()`, shared by all processes.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import sys
from time import monotonic_ns
from typing import Any, Callable, TypeVar

FOLDER_VARIABLE = "REPRO_PROBE"
FILE_NAME = "events"
# Events closer together than this share a write. A killed process loses at most this span.
_GATHER_NS = 20_000_000

_T = TypeVar("_T")
_waiting: list[tuple[Any, ...]] = []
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


@harmless
def flush() -> None:
    global _written_ns
    _written_ns = monotonic_ns()
    # Popping, unlike swapping lists, loses nothing that another thread appends meanwhile.
    events = []
    with contextlib.suppress(IndexError):
        while True:
            events.append(_waiting.pop())
    folder = os.environ.get(FOLDER_VARIABLE)
    if events and folder:
        line = json.dumps([os.getpid(), events[::-1]], default=lambda value: None) + "\n"
        file = os.open(f"{folder}/{FILE_NAME}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(file, line.encode())
        finally:
            os.close(file)


def emit(*event: Any) -> None:
    global _registered_pid
    _waiting.append(event)
    if monotonic_ns() - _written_ns > _GATHER_NS:
        flush()
    elif _registered_pid != os.getpid() and "multiprocessing.util" in sys.modules:
        # multiprocessing's children skip atexit, but run their finalizers.
        _registered_pid = os.getpid()
        sys.modules["multiprocessing.util"].Finalize(None, flush, exitpriority=-100)


atexit.register(flush)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_waiting.clear)
