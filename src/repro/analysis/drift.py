"""Do a trial's epochs get slower, and is the kernel then reclaiming memory or compacting it?"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from repro.analysis import metrics, units
from repro.analysis.change import change, exceeds, opposite
from repro.analysis.metrics import Metric
from repro.analysis.tables import outcome, typical
from repro.records import Panel, Sample, Series, Trial, Variant, Verdict

# Late epochs that take this many times as long as early ones count as a slow-down. The smallest
# that a thread reports is a doubling.
SLOWER = 1.5
Curve = Callable[[Trial], list[float]]


def durations(trial: Trial) -> list[float]:
    return [epoch.duration_s for epoch in metrics.epochs_of(trial)]


def _late_over_early(trial: Trial) -> float:
    times_s = durations(trial)
    if len(times_s) < 3:
        return math.nan
    # The first epoch may be slowed by warming up, and the second by the trouble itself.
    return metrics.divide(metrics.median(times_s[-(len(times_s) // 3) :]), min(times_s[:2]))


SLOWDOWN = Metric("Late over early epochs", _late_over_early, units.times, ("lower", "higher"))
COMPACTION = metrics.kernel_count("compact_stall")
RECLAIM = metrics.kernel_count("allocstall")
REREADS = metrics.kernel_count("workingset_refault")


def rise(read: Callable[[Sample], float | None]) -> Curve:
    """How far a running total rose in each epoch."""

    def curve(trial: Trial) -> list[float]:
        known = [(s.t_s, total) for s in trial.samples if (total := read(s)) is not None]
        if not known:
            return []
        times_s, totals = zip(*known, strict=True)
        spans = [(e.start_s, e.start_s + e.duration_s) for e in metrics.epochs_of(trial)]
        return [float(np.ptp(np.interp(span, times_s, totals))) for span in spans]

    return curve


def kernel_rise(name: str) -> Curve:
    return rise(lambda sample: None if sample.kernel is None else sample.kernel.get(name, 0))


def by_epoch(variants: Mapping[str, Variant], curve: Curve, y_label: str) -> Panel:
    """One line for each variant's typical trial."""
    lines = {name: curve(typical(variant)) for name, variant in variants.items()}
    series = [Series(name=name, x=list(range(1, len(y) + 1)), y=[*y]) for name, y in lines.items()]
    return Panel(kind="points", series=series, x_label="Epoch", y_label=y_label)


def slows(variant: Variant) -> Verdict:
    return exceeds(SLOWDOWN.of(variant), SLOWER)


def stays_flat(variant: Variant) -> Verdict:
    return opposite(slows(variant))


def slows_because_of(variant: Variant, control: Variant) -> Verdict:
    """Judge the claim that `variant` slows down for the one thing in which `control` differs."""
    if slows(variant) != "reproduced":
        return slows(variant)
    differs = change(control, variant, SLOWDOWN).verdict == "higher"
    return "reproduced" if differs or stays_flat(control) == "reproduced" else "inconclusive"


def describe(variant: Variant) -> str:
    if variant.trials[-1].outcome != "finished":
        return f"the run did not finish ({outcome(variant.trials[-1])})"
    return f"late epochs take {SLOWDOWN.of(variant).full} as long as early ones"


def mechanism(slow: Variant, control: Variant, without_advice: Variant) -> str:
    """Why `slow` slows down. `without_advice` is `slow` without NumPy's huge-page advice.

    A huge-page fault may also reclaim, so the counters alone can't tell the two apart. They cover
    the whole machine, and count only if every trial is above all of the control's.
    """

    def rose(metric: Metric) -> bool:
        return metric.of(slow).low > metric.of(control).high

    if stays_flat(without_advice) == "reproduced" and rose(COMPACTION):
        return "compaction for huge pages: its stalls rise, and without NumPy's advice it is flat"
    if slows(without_advice) == "reproduced" and (rose(RECLAIM) or rose(REREADS)):
        return "a shortage of memory: reclaim rises, and NumPy's huge-page advice is not needed"
    return "not settled: the counters and the huge-page control agree on no one mechanism"
