"""Watching a pipeline.

One script runs plainly and under `repro watch`, in turns, and times its own epochs after the
first. Two workers and the step keep both cores busy, so all that the watcher uses is taken from
them. The work is a stand-in: NumPy arithmetic on fresh 8 MiB arrays for a fixed CPU time, which
keeps the machine's changing speed out of the comparison. The cache is one tensor without huge
pages, the costliest kind to measure. With it PSS is read in the first epoch, and next after the
timed ones: over a long run those readings add 0.8% of one core. The peak is an allocation that a
worker holds for a second.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from torch.utils.data import DataLoader

from benchmarks.harness import Row, not_run
from repro.analysis import metrics, units
from repro.measure.pipeline import Pipeline
from repro.measure.trials import Bench
from repro.records import load_result

SCRIPT = """
import sys, time
import numpy as np, torch

cache_gib, sample_s, epochs = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
cache = torch.ones(cache_gib << 30, dtype=torch.uint8)
torch.set_num_threads(1)

def work(seconds):
    until = time.thread_time() + seconds
    values = np.ones(2**20 if seconds > 0.005 else 2**10)
    while time.thread_time() < until:
        np.cos(values[:1024], out=values[:1024])
    return values[:1024].copy()

class Samples:
    def __len__(self):
        return 2 * round(0.8 / sample_s)
    def __getitem__(self, index):
        return work(sample_s)

loader = torch.utils.data.DataLoader(
    Samples(), 2, num_workers=2, persistent_workers=True, multiprocessing_context="fork"
)
for epoch in range(epochs + 1):
    if epoch == 1:
        start = time.perf_counter()
    for batch in loader:
        work(sample_s / 2)
print((time.perf_counter() - start) / epochs)
"""


def overhead(work: str, cache_gib: int, sample_s: float, epochs: int, pairs: int) -> Row:
    if psutil.virtual_memory().available < (cache_gib + 3) << 30:
        return not_run(work, "unwatched", "too little memory")
    times: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as out:
        plain = [sys.executable, "-c", SCRIPT, str(cache_gib), str(sample_s), str(epochs)]
        watched = [sys.executable, "-m", "repro", "watch", "--out", out, "--", *plain]
        for pair in range(pairs):
            for is_watched in (False, True)[:: -1 if pair % 2 else 1]:
                command = watched if is_watched else plain
                done = subprocess.run(command, capture_output=True, check=True)
                times[is_watched].append(float(done.stdout))
        trials = [load_result(run).trials[0] for run in Path(out).iterdir()]
    assert all(trial.loader.epoch_count == epochs + 1 for trial in trials)
    ours, theirs = (metrics.Spread(tuple(times[key]), units.seconds) for key in (True, False))
    added = ours.median / theirs.median - 1
    result = f"{added:+.1%} (n={pairs})"
    # Watching makes nothing faster, so such a gain shows noise larger than the target.
    met = None if added < -0.02 else added <= 0.02
    result += ", too noisy to judge" * (met is None)
    return Row(work, ours.full, f"unwatched: {theirs.full}", result, "2%", met)


class Peak:
    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> int:
        block = np.ones(self.size_bytes, np.uint8)
        time.sleep(1)
        return block.size


def peaks() -> Iterator[Row]:
    with Bench() as bench:
        sizes = (1, 256 << 20, 2 << 30)
        pipelines = (Pipeline(partial(DataLoader, Peak(size), num_workers=1)) for size in sizes)
        base, *seen = (metrics.PEAK_UNRECLAIMABLE(bench.measure(one)) for one in pipelines)
    for size, peak in zip(sizes[1:], seen, strict=True):
        error = (peak - base) / size - 1
        known = f"allocated: {units.size(size)}"
        work = "A one-second peak, in a notebook"
        yield Row(work, units.size(peak - base), known, f"{error:+.1%}", "5%", abs(error) <= 0.05)


def run() -> Iterator[Row]:
    yield overhead("Epoch time, 40 ms to make a batch", 0, 0.02, epochs=6, pairs=2)
    yield overhead("The same, with a 10 GiB cache", 10, 0.02, epochs=6, pairs=2)
    yield overhead("Epoch time, 2 ms to make a batch", 0, 0.001, epochs=2, pairs=2)
    yield from peaks()
