"""Get the stack of a process that is stuck in native code, where its probe's thread can't run."""

import contextlib
import os
import re
import signal
from pathlib import Path

from repro.measure.collector import Collector
from repro.measure.system import read
from repro.probe.facts import frame_text
from repro.probe.monitor import DUMP_NAME

_STILL_S = 3
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (\S+)$', re.MULTILINE)


class Stuck:
    """Call `check` now and then. Python's `faulthandler` answers a signal without the GIL.

    The signal goes to the probe's own thread, so it interrupts no call of the script's, and only
    once the main thread has not run for seconds, so the frames that it reads hold still.
    """

    def __init__(self, folder: Path, collector: Collector) -> None:
        self._path, self._collector = folder / DUMP_NAME, collector
        # By pid: its main thread's run time, and since when that has been so.
        self._still: dict[int, tuple[str, float]] = {}
        self._asked: tuple[int, int, float] | None = None

    def check(self, pids: set[int], now_s: float) -> None:
        if self._asked:
            self._read_answer(*self._asked)
        before, self._still, self._asked = self._still, {}, None
        for pid in pids & self._collector.silent:
            ran = read(f"/proc/{pid}/schedstat").partition(" ")[0]
            since_s = before[pid][1] if ran and before.get(pid, ("",))[0] == ran else now_s
            self._still[pid] = ran, since_s
            if now_s - since_s > _STILL_S and not self._asked:
                self._ask(pid, since_s)
                del self._still[pid]

    def _ask(self, pid: int, since_s: float) -> None:
        thread, main, descriptor = self._collector.monitors[pid]
        with contextlib.suppress(OSError):
            # The script may have closed the descriptor, and its number may now be another file's.
            if Path(f"/proc/{pid}/task/{thread}/fd/{descriptor}").samefile(self._path):
                os.truncate(self._path, 0)
                os.kill(thread, signal.SIGURG)
                self._asked = pid, main, since_s

    def _read_answer(self, pid: int, main: int, since_s: float) -> None:
        dump = read(self._path).partition(f"{main:016x}")[2].partition("\n\n")[0]
        frames = _FRAME.findall(dump)[::-1]
        ours = [frame for frame in frames if Path(frame[0]).parent.parts[-2:] == ("repro", "probe")]
        if theirs := [frame_text(*frame) for frame in frames if frame not in ours]:
            is_waiting = any(function == "next_batch" for _, _, function in ours)
            self._collector.stuck(pid, theirs[-12:], since_s if is_waiting else None)
