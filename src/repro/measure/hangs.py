"""Notice a trial that will never end, and say which of the machine's limits it ran into.

When a DataLoader's worker can't send a batch, the error is only printed, by a background thread,
and the trainer waits for ever.
"""

import contextlib
import errno
import re
import resource
import shutil
from collections.abc import Callable
from pathlib import Path

from repro.measure.sampler import Sampler
from repro.measure.system import DEV_SHM
from repro.probe.events import FILE_NAME

# How long a trial may do nothing: once it has printed such an error, and otherwise.
AFTER_ERROR_S, LONGEST_IDLE_S = 10, 300
_NO_SHARED_MEMORY = r"unable to (?:allocate shared memory|write to file </torch_)|Bus error"
_NO_DESCRIPTOR = r"Too many open files|received 0 items of ancdata"


def way_out(output: str) -> str:
    """Advice for the terminal, if a trial's traceback or output shows that it met a limit."""
    if re.search(_NO_SHARED_MEMORY, output) and DEV_SHM.is_dir():
        return (
            f"Shared memory ran out: {DEV_SHM} holds {shutil.disk_usage(DEV_SHM).total >> 20:,} "
            "MiB. Give it more (in Docker, --shm-size=8g), or use fewer workers or smaller batches."
        )
    if re.search(_NO_DESCRIPTOR, output):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return f"Open files ran out: the limit here is {limit:,}. Raise it with `ulimit -n`."
    return ""


def no_room(temporary: Path) -> str:
    return f"no space is left in {temporary}. Set TMPDIR to another folder"


def require_room(folder: Path) -> None:
    """The probe drops the events that it can't write, which would falsify the measurement."""
    if shutil.disk_usage(folder).free < 2**16:
        raise OSError(errno.ENOSPC, no_room(folder.parent))


class Hang:
    """`output()` gives what the trial has printed, and `folder` receives its events."""

    def __init__(self, sampler: Sampler, folder: Path, output: Callable[[], str]) -> None:
        self._sampler, self._events, self._output = sampler, folder / FILE_NAME, output
        self._active_s, self._cpu_s, self._event_ns = 0.0, 0.0, 0
        self.found = False

    def check(self) -> bool:
        now_s, last, event_ns = self._sampler.now_s(), self._sampler.samples.last, 0
        cpu_s = last.cpu_s if last else 0
        with contextlib.suppress(FileNotFoundError):
            event_ns = self._events.stat().st_mtime_ns
        # Waiting processes poll, so a little CPU time is no sign of life.
        if event_ns != self._event_ns or cpu_s > self._cpu_s + 1:
            self._active_s, self._cpu_s, self._event_ns = now_s, cpu_s, event_ns
        idle_s = now_s - self._active_s
        self.found = idle_s > LONGEST_IDLE_S or (
            idle_s > AFTER_ERROR_S and bool(way_out(self._output()))
        )
        return self.found
