"""What the benchmarks share: side-by-side timing, and the row that each result becomes."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Row:
    """One comparison from one run. `met` is None where there is no target or the peer is absent."""

    work: str
    ours: str
    peer: str
    result: str
    target: str = ""
    met: bool | None = None


def side_by_side(
    calls: dict[str, Callable[[], object]],
    repeats: int = 5,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Median seconds of each call, with the repeats interleaved. Warm the calls up first."""
    seconds = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            start = clock()
            call()
            seconds[name].append(clock() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def speedup(work: str, ours_s: float, peer: str, peer_s: float, target: float | None = None) -> Row:
    ratio = peer_s / ours_s
    return Row(
        work,
        f"{ours_s * 1e3:,.1f} ms",
        f"{peer}: {peer_s * 1e3:,.1f} ms",
        f"{ratio:.2f}× as fast",
        f"{target:g}×" if target else "",
        ratio >= target if target else None,
    )


def not_run(work: str, peer: str, why: str = "not installed") -> Row:
    return Row(work, "", peer, f"not run: {why}")


def real_samples() -> Path | None:
    folder = os.environ.get("REPRO_SAMPLES")
    return Path(folder).resolve() if folder else None
