"""When a set-up, such as building a cache, has paid for itself."""

import math

from repro.analysis import metrics, units
from repro.analysis.metrics import Metric, divide, epochs_of, median
from repro.records import Trial, Variant


def break_even(baseline: Variant) -> Metric:
    """The first epoch by whose end a trial has taken no longer in all than `baseline`.

    An epoch is the baseline's number of samples, so shorter epochs earn nothing.
    """
    samples = Metric("", lambda trial: median(e.samples for e in epochs_of(trial))).of(baseline)

    def start_s(trial: Trial) -> float:
        first_s = median(divide(e.duration_s, e.samples) for e in epochs_of(trial)[:1])
        return metrics.SETUP(trial) + first_s * samples.median

    def epoch(trial: Trial) -> float:
        if any(trial is own for own in baseline.trials):
            return 0
        owed_s = start_s(trial) - Metric("", start_s).of(baseline).median
        per_sample_s = metrics.PER_SAMPLE.of(baseline).median - metrics.PER_SAMPLE(trial)
        saved_s = per_sample_s * samples.median
        if math.isnan(owed_s + saved_s):
            return math.nan
        return 1 + max(0, math.ceil(owed_s / saved_s)) if saved_s > 0 else math.inf

    def show(value: float) -> str:
        return {0: "", math.inf: "never"}.get(value, units.number(value))

    return Metric("Breaks even in epoch", epoch, show, ("earlier", "later"))
