"""Is one variant faster than another? The process is the unit of replication."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, stdtrit

from repro.analysis import units
from repro.analysis.metrics import EPOCH, Metric, Spread, divide
from repro.records import Variant, Verdict

MIN_REPEATS = 3
CONFIDENCE = 0.95
# However steady the repeats, a smaller change than this is not called one.
SMALLEST = 1.03


@dataclass(frozen=True)
class Change:
    """`ratio` is after over before, by medians. `low` and `high` bound it, or are NaN."""

    ratio: float
    low: float
    high: float
    words: tuple[str, str]

    @property
    def verdict(self) -> str:
        """One of `words` (for times, "faster" or "slower"), or "inconclusive"."""
        if self.high < 1 and self.ratio < 1 / SMALLEST:
            return self.words[0]
        if self.low > 1 and self.ratio > SMALLEST:
            return self.words[1]
        return "inconclusive"

    def judge(self, claimed: str, by: float = 1.1) -> Verdict:
        """Judge a claim of "faster" or "slower" by a factor of about `by`.

        It is reproduced if the change goes that way, and not reproduced if the interval rules out
        so large a change. "same" claims that any change is within that factor.
        """
        if claimed == "same":
            if 1 / by < self.low and self.high < by:
                return "reproduced"
            return "not reproduced" if self.low > by or self.high < 1 / by else "inconclusive"
        if claimed not in self.words:
            raise ValueError(f"claimed is {claimed!r}: use 'same' or one of {self.words}")
        if self.low > 1 / by if claimed == self.words[0] else self.high < by:
            return "not reproduced"
        return "reproduced" if self.verdict == claimed else "inconclusive"

    def __str__(self) -> str:
        if not self.ratio > 0:
            return units.NOT_AVAILABLE
        if self.verdict == "inconclusive":
            most = max(self.high, 1 / self.low) - 1
            if most < 0.1:
                return f"inconclusive (within {math.ceil(most * 100)}%)"
            return f"inconclusive ({self.ratio - 1:+z.0%})"
        return f"{units.times(max(self.ratio, 1 / self.ratio))} {self.verdict}"


def change_between(
    before: Spread, after: Spread, words: tuple[str, str] = ("faster", "slower")
) -> Change:
    """Welch's interval on the logarithms, since timing noise is proportional."""
    ratio = divide(after.median, before.median)
    if any(len(each.values) < MIN_REPEATS or each.low <= 0 for each in (before, after)):
        return Change(ratio, math.nan, math.nan, words)
    logs = [np.log(each.values) for each in (before, after)]
    variances = np.array([max(each.var(ddof=1), 1e-12) / len(each) for each in logs])
    freedom = variances.sum() ** 2 / (variances**2 / [len(each) - 1 for each in logs]).sum()
    margin = stdtrit(freedom, (1 + CONFIDENCE) / 2) * math.sqrt(variances.sum())
    shift = logs[1].mean() - logs[0].mean()
    return Change(ratio, float(np.exp(shift - margin)), float(np.exp(shift + margin)), words)


def change(before: Variant, after: Variant, metric: Metric = EPOCH) -> Change:
    return change_between(metric.of(before), metric.of(after), metric.words)


def exceeds(spread: Spread, bound: float, repeats: int = MIN_REPEATS) -> Verdict:
    """Judge the claim that a value is above `bound`, by a sign test as strict as three of three.

    Up to five trials must all agree. Five of six will do, and seven of nine.
    """
    count = len(spread.values)
    above = sum(value > bound for value in spread.values)
    dissent = min(above, count - above)
    if (
        count < repeats
        or math.isnan(bound)
        or (dissent and bdtr(dissent, count, 0.5) > 0.5**MIN_REPEATS)
    ):
        return "inconclusive"
    return "reproduced" if above > dissent else "not reproduced"


def opposite(verdict: Verdict) -> Verdict:
    """The verdict on the claim that says the opposite."""
    flipped: dict[Verdict, Verdict] = {
        "reproduced": "not reproduced",
        "not reproduced": "reproduced",
    }
    return flipped.get(verdict, verdict)
