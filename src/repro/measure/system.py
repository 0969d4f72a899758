"""Counters of the whole machine, and the limits of the container that we may be in."""

import contextlib
import os
import re
import shutil
from collections import Counter
from functools import cache
from pathlib import Path

import psutil

DEV_SHM = Path("/dev/shm")
# Each sums its per-zone and per-kind lines. The first four tell compaction from reclaim.
_VMSTAT = re.compile(
    r"^(compact_stall|compact_fail|thp_fault_fallback|pgmigrate_fail|pgscan_direct|pgmajfault"
    r"|pswpin|pswpout|oom_kill|allocstall(?=_)|workingset_refault)"
    r"(?:_(?:dma|dma32|normal|movable|device|anon|file))? (\d+)$",
    re.MULTILINE,
)
# Limit, usage, and the line of memory.stat that gives reclaimable cache: cgroup v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", r"^(?:in)?active_file (\d+)"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
)


def read(path: Path | str) -> str:
    """A kernel file's text; empty where the system lacks it or its process has gone."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def stat_fields(pid: int) -> list[str]:
    """Those after the process's name, which may hold spaces. The first is its state."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def kernel_counters() -> dict[str, int] | None:
    """Reclaim and compaction events, and microseconds stalled on CPU, memory and I/O."""
    counters: Counter[str] = Counter()
    for name, value in _VMSTAT.findall(read("/proc/vmstat")):
        counters[name] += int(value)
    for resource in ("cpu", "memory", "io"):
        if some := re.search(r"total=(\d+)", read(f"/proc/pressure/{resource}")):
            counters[f"pressure_{resource}_us"] = int(some[1])
    return dict(counters) or None


class CoreTimes:
    """Seconds that the cores which `pid` may use have spent idle and busy, since this was made."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cores: set[int] = set()
        self._last = self._read()
        self._idle_s = self._busy_s = 0.0

    @staticmethod
    def _read() -> dict[int, tuple[int, int]]:
        found = {}
        for core, line in re.findall(r"^cpu(\d+) (.*)", read("/proc/stat"), re.MULTILINE):
            # Time stolen by the host counts as busy. Guests' time, after it, is counted twice.
            ticks = [int(word) for word in line.split()[:8]]
            found[int(core)] = sum(ticks[3:5]), sum(ticks) - sum(ticks[3:5])
        return found

    def totals(self) -> tuple[float | None, float | None]:
        last, now = self._last, self._read()
        if not now:
            return None, None
        with contextlib.suppress(OSError):
            self._cores = os.sched_getaffinity(self._pid)
        for core in self._cores & now.keys() & last.keys():
            self._idle_s += max(0, now[core][0] - last[core][0]) / os.sysconf("SC_CLK_TCK")
            self._busy_s += max(0, now[core][1] - last[core][1]) / os.sysconf("SC_CLK_TCK")
        self._last = now
        return self._idle_s, self._busy_s


def dev_shm_used() -> int | None:
    return shutil.disk_usage(DEV_SHM).used if DEV_SHM.is_dir() else None


def _cgroups(controller: str) -> list[Path]:
    """This process's groups and their ancestors, any of which may set the limit."""
    root, folders = Path("/sys/fs/cgroup"), []
    for line in read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            folders += [root / controllers / part for part in (own, *own.parents)]
    return folders


@cache
def _memory_limit() -> tuple[int, Path, str] | None:
    limits = [
        (int(text), folder / usage, cached)
        for folder in _cgroups("memory")
        for limit, usage, cached in _MEMORY_FILES
        if (text := read(folder / limit).strip()).isdigit()
    ]
    return min((one for one in limits if one[0] < psutil.virtual_memory().total), default=None)


def container_memory() -> tuple[int, int] | None:
    """The container's memory limit, and how much of it is free or reclaimable."""
    if not (found := _memory_limit()):
        return None
    limit, usage, cached = found
    cache_bytes = re.findall(cached, read(usage.with_name("memory.stat")), re.MULTILINE)
    return limit, limit - int(read(usage) or 0) + sum(map(int, cache_bytes))


def container_cores() -> float | None:
    quotas = []
    for folder in _cgroups("cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = " ".join(read(folder / name) for name in files).split()
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def available_bytes() -> int:
    """The kernel's MemAvailable, or the container's room if that is less."""
    limited = container_memory()
    machine = psutil.virtual_memory().available
    return min(machine, limited[1]) if limited else machine
