"""What only a process itself can tell: its thread pools and limits, the pinned pool, its crash."""

from __future__ import annotations

import atexit
import os
import re
import sys
from pathlib import Path
from typing import Any, Callable

from . import facts
from .events import emit, harmless

_EVERY_NS = 250_000_000
# A part of a shared library's name, the pool's name, and the function that gives its size.
_NATIVE_POOLS = (
    ("openblas", "OpenBLAS", "openblas_get_num_threads"),
    ("openblas", "OpenBLAS", "openblas_get_num_threads64_"),
    ("openblas", "OpenBLAS", "scipy_openblas_get_num_threads"),
    ("openblas", "OpenBLAS", "scipy_openblas_get_num_threads64_"),
    ("mkl_rt", "MKL", "MKL_Get_Max_Threads"),
    ("omp", "OpenMP", "omp_get_max_threads"),
)
_last = (0, 0)
_told: dict[str, Any] = {}
# Found once, and inherited by forked workers: reading the memory map takes milliseconds.
_native: list[tuple[str, Callable[[], int]]] | None = None


def report_state(now_ns: int) -> None:
    global _last
    pid = os.getpid()
    if pid != _last[0]:
        _told.clear()
    elif now_ns - _last[1] < _EVERY_NS:
        return
    _last = pid, now_ns
    _report_process()
    _report_pinned(now_ns)


def rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    given = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")
    return int(given) if given.isdecimal() else None


@harmless
def find_native_pools() -> None:
    global _native
    if _native is not None:
        return
    _native = []
    import ctypes

    mapped = re.findall(r"/\S*\.so\S*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    for path in set(mapped):
        if re.match(r"lib(scipy_)?(openblas|mkl_rt|[gi]?omp)", name := Path(path).name):
            library = ctypes.PyDLL(path, os.RTLD_NOLOAD)
            for part, pool, function in _NATIVE_POOLS:
                if part in name and hasattr(library, function):
                    _native.append((pool, library[function]))


@harmless
def _threads() -> dict[str, int]:
    find_native_pools()
    threads: dict[str, int] = {}
    if "torch" in sys.modules:
        threads["torch"] = sys.modules["torch"].get_num_threads()
    if "SimpleITK" in sys.modules:
        itk = sys.modules["SimpleITK"].ProcessObject
        threads["SimpleITK"] = itk.GetGlobalDefaultNumberOfThreads()
    if "cv2" in sys.modules:
        threads["cv2"] = sys.modules["cv2"].getNumThreads()
    for pool, size in _native or ():
        threads[pool] = max(threads.get(pool, 0), size())
    return threads


@harmless
def _report_process() -> None:
    now = {
        "threads": _threads() or {},
        "open_files_limit": os.sysconf("SC_OPEN_MAX"),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
    }
    if now != _told:
        _told.update(now)
        emit("process", now)


@harmless
def _report_pinned(now_ns: int) -> None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        stats = torch.cuda.host_memory_stats()
        emit("pinned", now_ns, stats["allocated_bytes.current"], stats.get("active_bytes.current"))


@harmless
def _report_crash() -> None:
    # Python leaves an uncaught exception here, so `sys.excepthook` can stay as it is.
    if error := getattr(sys, "last_value", None):
        emit("crash", facts.failure(error))


def follow_process() -> None:
    """Say that the probe is attached, and at the end tell of an uncaught exception."""
    emit("attached")
    atexit.register(_report_crash)
