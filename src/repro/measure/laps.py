"""Time and exact peak memory of consecutive steps inside one measured process.

The sampler looks ten times a second, and so misses a short-lived copy. The kernel's own high-water
mark misses nothing, and can be reset between steps.
"""

import re
import sys
import time
from pathlib import Path

from repro.measure.pipeline import note


def _status_bytes(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024


def _peak_bytes() -> int | None:
    """The most private and shared memory that this process held since the last call."""
    if sys.platform != "linux":
        return None
    # Libraries' code is resident too, and a forked worker maps more of it as it goes.
    peak = _status_bytes("VmHWM") - _status_bytes("RssFile")
    Path("/proc/self/clear_refs").write_text("5")
    return peak


class Laps:
    """After `start()`, each `lap(name)` notes `NAME_s` and `NAME_bytes` for the step just ended.

    The bytes are the step's peak above the start, so they include what earlier steps still hold.
    """

    def start(self) -> None:
        _peak_bytes()
        self._base_bytes, self._start_s = _peak_bytes(), time.perf_counter()

    def lap(self, name: str) -> None:
        seconds, peak = time.perf_counter() - self._start_s, _peak_bytes()
        added = None if peak is None or self._base_bytes is None else peak - self._base_bytes
        note(**{f"{name}_s": seconds, f"{name}_bytes": added})
        self._start_s = time.perf_counter()
