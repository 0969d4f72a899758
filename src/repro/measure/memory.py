"""The costly reading: PSS over a set of processes, and the shared memory that they hold."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from repro.measure.system import DEV_SHM, read, stat_fields
from repro.records import Memory

_FIELD = re.compile(r"^(\w+): +(\d+) kB", re.MULTILINE)
# From Linux's sched.h.
_PF_EXITING = 0x4


def named_segments(pids: Collection[int]) -> list[Path]:
    """The files that torch's `file_system` sharing strategy made for these processes."""
    owned = tuple(f"torch_{pid}_" for pid in pids)
    return [path for path in DEV_SHM.glob("torch_*") if path.name.startswith(owned)]


def held_shared_bytes(pids: Collection[int]) -> int:
    """Bytes in the shared-memory files that these processes hold, mapped or not."""
    paths: list[str | Path] = [*named_segments(pids)]
    for pid in pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if os.readlink(entry.path).startswith(("/dev/shm/", "/memfd:")):  # noqa: PTH115
                        paths.append(entry.path)
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):
            stat = os.stat(path)  # noqa: PTH116
            sizes[stat.st_dev, stat.st_ino] = stat.st_blocks * 512
    return sum(sizes.values())


def _rollup(pid: int) -> dict[str, int]:
    return {name: int(kib) << 10 for name, kib in _FIELD.findall(read(f"/proc/{pid}/smaps_rollup"))}


def _uss(rollup: dict[str, int]) -> int:
    return rollup["Private_Clean"] + rollup["Private_Dirty"]


def _is_exiting(pid: int) -> bool:
    """Its memory can't be read any more, but still has its share of the others' pages."""
    stat = stat_fields(pid)
    return bool(stat and int(stat[6]) & _PF_EXITING and (stat[0] != "Z" or int(stat[17]) > 1))


def read_uss(pid: int) -> int | None:
    return _uss(own) if (own := _rollup(pid)) else None


def read_memory(pids: Collection[int], t_s: float, template: int | None = None) -> Memory | None:
    """`template` is one of `pids`, from which the rest were forked."""
    total: Counter[str] = Counter()
    uss = {}
    for pid in pids:
        if own := _rollup(pid):
            total.update(own)
            if pid == template:
                # The originals of pages that the trial has written to. A script has no such copy.
                total["Pss"] -= min(own["Private_Dirty"], own["Anonymous"])
            uss[pid] = _uss(own)
        elif _is_exiting(pid):
            return None
    if not uss:
        return None
    # Kernels before 5.3 don't split PSS by kind, so there all of it reads as private.
    private = total["Pss"] - total["Pss_Shmem"] - total["Pss_File"]
    return Memory(
        t_s=t_s,
        private_bytes=private,
        shared_bytes=total["Pss_Shmem"],
        file_bytes=total["Pss_File"],
        in_flight_bytes=max(0, held_shared_bytes(pids) - total["Pss_Shmem"]),
        uss_bytes=uss,
    )
