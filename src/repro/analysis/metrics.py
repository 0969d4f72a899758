"""What is read off a trial, and its spread over a variant's trials. NaN means not available.

Where a trial has several epochs, the first is its warm-up: per-epoch metrics are medians over the
others.
"""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from repro.analysis import units
from repro.records import Epoch, Memory, Sample, Trial, Variant


def median(values: Iterable[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return statistics.median(known) if known else math.nan


def divide(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.nan


@dataclass(frozen=True)
class Spread:
    """One value for each trial. It prints as its median, and `full` adds the range."""

    values: tuple[float, ...]
    show: units.Format = units.number

    @property
    def median(self) -> float:
        return median(self.values)

    @property
    def low(self) -> float:
        return min(self.values, default=math.nan)

    @property
    def high(self) -> float:
        return max(self.values, default=math.nan)

    @property
    def full(self) -> str:
        middle, low, high = map(self.show, (self.median, self.low, self.high))
        if low == high:
            return middle
        unit = middle.lstrip("-0123456789.,")
        if unit and all(end.lstrip("-0123456789.,") == unit for end in (low, high)):
            low, high = low.removesuffix(unit), high.removesuffix(unit)
        return f"{middle} ({low}–{high})"

    def __str__(self) -> str:
        return self.show(self.median)


@dataclass(frozen=True)
class Metric:
    """`metric(trial)` is a number, and `metric.of(variant)` its spread over the finished trials.

    `words` say what a lower and a higher value are called. With `at_cap`, a variant that never
    finished still has a value, which is then a lower bound.
    """

    label: str
    read: Callable[[Trial], float]
    show: units.Format = units.seconds
    words: tuple[str, str] = ("faster", "slower")
    at_cap: bool = False

    def __call__(self, trial: Trial) -> float:
        return self.read(trial)

    def of(self, variant: Variant) -> Spread:
        capped = [trial for trial in variant.trials if self.at_cap and "cap" in trial.outcome]
        values = (self.read(trial) for trial in variant.finished or capped)
        return Spread(tuple(value for value in values if not math.isnan(value)), self.show)


def epochs_of(trial: Trial) -> list[Epoch]:
    return trial.loader.epochs if trial.loader else []


def per_epoch(read: Callable[[Epoch], float]) -> Callable[[Trial], float]:
    return lambda trial: median(map(read, epochs_of(trial)[1:] or epochs_of(trial)))


def _most(values: Iterable[float | None]) -> float:
    return max((value for value in values if value is not None), default=math.nan)


def _memory(label: str, read: Callable[[Memory], float], above_start: bool = False) -> Metric:
    def peak(trial: Trial) -> float:
        start = read(trial.memory[0]) if above_start and trial.memory else 0
        return _most(map(read, trial.memory)) - start

    return Metric(label, peak, units.size, ("smaller", "larger"), at_cap=True)


def _worker_uss(trial: Trial) -> float:
    workers = (process.pid for process in trial.processes if process.role == "worker")
    return median(_most(memory.uss_bytes.get(pid) for memory in trial.memory) for pid in workers)


def _counter(label: str, read: Callable[[Sample], float | None], show: units.Format) -> Metric:
    def most(trial: Trial) -> float:
        return _most(map(read, trial.samples))

    return Metric(label, most, show, ("lower", "higher"), at_cap=True)


def stage_time(name: str, cpu: bool = False) -> Metric:
    """Time per call of a transform or other stage, wherever in the tree it ran."""

    def read(trial: Trial) -> float:
        tallies = [trial.stages, *(loader.stages for loader in trial.loaders)]
        stages = [tally[name] for tally in tallies if name in tally]
        total_s = sum(stage.cpu_s if cpu else stage.wall_s for stage in stages)
        return divide(total_s, sum(stage.calls for stage in stages))

    return Metric(f"{name}, CPU" if cpu else name, read)


def noted(name: str, label: str = "", show: units.Format = units.number) -> Metric:
    """A number that the pipeline recorded with `note(name=...)`."""

    def read(trial: Trial) -> float:
        value = trial.notes.get(name)
        return math.nan if value is None else float(value)

    return Metric(label or name, read, show, ("lower", "higher"), at_cap=True)


def kernel_count(name: str) -> Metric:
    """How far one of the machine's kernel counters moved, such as `compact_stall`."""
    return _counter(
        name, lambda s: None if s.kernel is None else s.kernel.get(name, 0), units.number
    )


SETUP = Metric("Set-up", lambda trial: math.nan if trial.setup_s is None else trial.setup_s)
EPOCH = Metric("Epoch", per_epoch(lambda epoch: epoch.duration_s))
FIRST_EPOCH = Metric("First epoch", lambda t: median(e.duration_s for e in epochs_of(t)[:1]))
CEILING = Metric("Steps alone", per_epoch(lambda epoch: epoch.step_s))
STEP = Metric("Step", per_epoch(lambda epoch: epoch.step_s / epoch.batches))
FIRST_BATCH = Metric("First batch", per_epoch(lambda epoch: epoch.first_wait_s))
STEADY_WAIT = Metric(
    "Wait per later batch",
    per_epoch(lambda e: divide(e.wait_s - e.first_wait_s - e.end_wait_s, e.batches - 1)),
)
WAITING = Metric(
    "Waiting",
    per_epoch(lambda e: divide(e.wait_s, e.duration_s)),
    units.percent,
    ("lower", "higher"),
)
PER_SAMPLE = Metric("Per sample", per_epoch(lambda epoch: divide(epoch.duration_s, epoch.samples)))

PEAK_PSS = _memory("Peak PSS", lambda memory: memory.pss_bytes)
PEAK_UNRECLAIMABLE = _memory("Peak unreclaimable", lambda memory: memory.unreclaimable_bytes)
ADDED_MEMORY = _memory("Memory above imports", lambda m: m.unreclaimable_bytes, above_start=True)
PEAK_SHARED = _memory("Peak shared memory", lambda m: m.shared_bytes + m.in_flight_bytes)
WORKER_USS = Metric("Worker's own", _worker_uss, units.size, ("smaller", "larger"), at_cap=True)

PEAK_RSS_SUM = _counter("Peak summed RSS", lambda sample: sample.rss_sum_bytes, units.size)
CPU_USER = _counter("User CPU", lambda sample: sample.cpu_user_s, units.seconds)
CPU_SYSTEM = _counter("System CPU", lambda sample: sample.cpu_system_s, units.seconds)
PINNED = _counter("Pinned pool", lambda sample: sample.pinned_bytes, units.size)
