"""Follow a process and its descendants, and read their cheap counters."""

import contextlib
import re
from dataclasses import dataclass

import psutil

from repro.measure.system import read, stat_fields
from repro.records import Use


@dataclass
class Counters:
    """One process's totals, with those of the children that it has reaped."""

    user_s: float
    system_s: float
    rss_bytes: int
    virtual_bytes: int
    threads: int
    open_files: int
    minor_faults: int | None = None
    major_faults: int | None = None
    read_bytes: int | None = None
    own: Use | None = None
    # The signal that killed it, while its parent has yet to reap it.
    killed_by: int = 0


def _counters(process: psutil.Process) -> Counters:
    with process.oneshot():
        cpu, memory = process.cpu_times(), process.memory_info()
        counters = Counters(
            cpu.user + cpu.children_user,
            cpu.system + cpu.children_system,
            memory.rss,
            memory.vms,
            process.num_threads(),
            process.num_fds() if memory.rss else 0,
        )
    own = counters.own = Use(
        open_files=counters.open_files, threads=counters.threads, cpu_s=cpu.user + cpu.system
    )
    if schedule := read(f"/proc/{process.pid}/schedstat").split():
        own.queued_s = int(schedule[1]) / 1e9
    if stat := stat_fields(process.pid):
        own.anon_bytes, own.minor_faults = memory.rss - memory.shared, int(stat[7])
        if stat[0] == "Z" and len(stat) > 49:
            counters.killed_by = int(stat[49]) & 0x7F
        counters.minor_faults = int(stat[7]) + int(stat[8])
        counters.major_faults = int(stat[9]) + int(stat[10])
    if disk := re.search(r"^read_bytes: (\d+)", read(f"/proc/{process.pid}/io"), re.MULTILINE):
        counters.read_bytes = int(disk[1])
    return counters


class Tree:
    """The live descendants of `root`, kept even after their parent has died."""

    def __init__(self, root: int) -> None:
        self.members: dict[int, psutil.Process] = {}
        self.parents: dict[int, int] = {}
        self._seen = {root}
        with contextlib.suppress(psutil.Error):
            self.members[root] = psutil.Process(root)

    def refresh(self) -> bool:
        """Return whether the members changed. Each process on the machine is read only once."""
        live, before = set(psutil.pids()), set(self.members)
        fresh: dict[psutil.Process, int] = {}
        for pid in live - self._seen:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                fresh[process] = process.ppid()
        self._seen = live
        while children := [child for child, parent in fresh.items() if parent in self.members]:
            for child in children:
                self.members[child.pid], self.parents[child.pid] = child, fresh.pop(child)
        self.members = {pid: process for pid, process in self.members.items() if pid in live}
        self.parents = {pid: parent for pid, parent in self.parents.items() if pid in live}
        return before != set(self.members)

    def counters(self) -> dict[int, Counters]:
        """Parents first, so that a child reaped meanwhile is missed once, not counted twice."""
        found = {}
        for pid, process in self.members.items():
            with contextlib.suppress(psutil.Error):
                found[pid] = _counters(process)
        return found

    def kill(self) -> None:
        self.refresh()
        for process in self.members.values():
            with contextlib.suppress(psutil.Error):
                process.kill()
