"""What only a process itself can tell: its libraries' thread pools, and the pinned pool."""

from __future__ import annotations

import os
import sys

from .events import emit, harmless

_EVERY_NS = 250_000_000
_last = (0, 0)
_threads: dict[str, int] = {}


def report_state(now_ns: int) -> None:
    global _last
    pid = os.getpid()
    if pid != _last[0]:
        _threads.clear()
    elif now_ns - _last[1] < _EVERY_NS:
        return
    _last = pid, now_ns
    _report_threads()
    _report_pinned(now_ns)


@harmless
def _report_threads() -> None:
    threads = {}
    if "torch" in sys.modules:
        threads["torch"] = sys.modules["torch"].get_num_threads()
    if "SimpleITK" in sys.modules:
        itk = sys.modules["SimpleITK"].ProcessObject
        threads["SimpleITK"] = itk.GetGlobalDefaultNumberOfThreads()
    if threads != _threads:
        _threads.update(threads)
        emit("threads", threads)


@harmless
def _report_pinned(now_ns: int) -> None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        stats = torch.cuda.host_memory_stats()
        emit("pinned", now_ns, stats["allocated_bytes.current"], stats.get("active_bytes.current"))
