"""A thread in each loading process: it samples the fetches' stacks, and speaks up in a stall.

It needs no timer signal and no ptrace, and `threading` does not list it.
"""

from __future__ import annotations

import _thread
import faulthandler
import functools
import os
import signal
import sys
import threading
from time import monotonic_ns, sleep
from typing import Any

from .events import FOLDER_VARIABLE, after_fork, emit, flush, harmless
from .places import stack

DUMP_NAME = "stacks"
_REST_S = 0.25
_SECOND_NS = 1_000_000_000
# Samples come 20 ms apart at first, that much further with each hundred, and at last 100 ms apart.
_SAMPLE_S, _RAMP, _SLOWEST = 0.02, 100, 5

# By thread: the fetch in progress, and the loader waited on with the time of asking.
fetching: dict[int, Any] = {}
waiting: dict[int, tuple[int, int]] = {}


class _Monitor:
    def __init__(self) -> None:
        self.started = self.resting = False
        self.progress_ns = self.fetched_ns = self.tended_ns = self.looked_ns = self.samples = 0
        self.told_place: object = None
        self.told_waits: set[tuple[int, int]] = set()
        self.alarm = _thread.allocate_lock()
        self.alarm.acquire()

    def run(self, dump: int | None) -> None:
        # Signals go on reaching the threads that they did.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGURG})
        if dump is not None:
            emit("monitor", threading.get_native_id(), _main_thread(), dump)
            flush()
        phase, last_ns = os.getpid() * 0.618 % 1, monotonic_ns()
        while True:
            self.resting = True
            if fetching or last_ns - self.fetched_ns < _SECOND_NS // 4:
                self.resting = False
                # Uneven gaps never fall in step with the batches, and draw no random number.
                phase = (phase + 0.618034) % 1
                sleep(_SAMPLE_S * (0.2 + 1.6 * phase) * min(_SLOWEST, 1 + self.samples / _RAMP))
                now_ns = monotonic_ns()
                self.sample(now_ns - last_ns)
            else:
                self.alarm.acquire(timeout=_REST_S)
                now_ns = monotonic_ns()
            last_ns = now_ns
            if now_ns - self.tended_ns > _REST_S * 0.9e9:
                self.tended_ns = now_ns
                self.tend(now_ns)

    @harmless
    def sample(self, weight_ns: int) -> None:
        if fetching:
            self.samples += 1
            frames = sys._current_frames()
            # This frame, held by its own variable, would keep the others and their arrays alive.
            del frames[_thread.get_ident()]
            for thread, fetch in list(fetching.items()):
                fetch.sample(frames[thread], weight_ns)

    @harmless
    def tend(self, now_ns: int) -> None:
        still_ns = now_ns - self.progress_ns
        if still_ns > _SECOND_NS and now_ns - self.looked_ns > min(still_ns / 3, 8 * _SECOND_NS):
            self.looked_ns = now_ns
            # Only news is told, so that silence still means that nothing moves.
            place = self.progress_ns, stack(sys._current_frames().get(_main_thread()))
            if place != self.told_place:
                self.told_place = place
                emit("stack", place[1])
        long_waits = {wait for wait in list(waiting.values()) if now_ns - wait[1] > _SECOND_NS}
        for wait in long_waits - self.told_waits:
            emit("waiting", *wait)
        self.told_waits = long_waits
        flush()


def _main_thread() -> int:
    return threading.main_thread().ident or 0


_monitor = _Monitor()


@after_fork
def _forget_parent() -> None:
    global _monitor
    _monitor = _Monitor()
    fetching.clear()
    waiting.clear()


@functools.cache
@harmless
def _dump_file() -> int | None:
    """Where SIGURG has the stacks written, for when native code keeps this thread from running."""
    if signal.getsignal(signal.SIGURG) != signal.SIG_DFL:
        return None
    path = f"{os.environ[FOLDER_VARIABLE] or os.devnull}/{DUMP_NAME}"
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    faulthandler.register(signal.SIGURG, descriptor, all_threads=True)
    return descriptor


@harmless
def _start() -> None:
    _monitor.started = True
    _thread.start_new_thread(harmless(_monitor.run), (_dump_file(),))


@harmless
def _wake() -> None:
    _monitor.resting = False
    _monitor.alarm.release()


def follow_on(epochs: int) -> None:
    """This worker follows those of `epochs` earlier epochs, whose samples count as its own."""
    _monitor.samples = epochs * _RAMP // 3


def progress(now_ns: int, fetch: bool = False) -> None:
    """This process is getting on with its batches."""
    _monitor.progress_ns = now_ns
    if fetch:
        _monitor.fetched_ns = now_ns
        if _monitor.resting:
            _wake()
    if not _monitor.started:
        _start()
