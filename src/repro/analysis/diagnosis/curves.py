"""Tell a curve that keeps rising from one that jumps, wobbles or levels off."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from repro.analysis import units
from repro.records import Trial

Point = tuple[float, float]
Span = tuple[float, float]
_PARTS = 4


@dataclass(frozen=True)
class Growth:
    """A steady rise at `rate` per second, to `last`, over `span_s`."""

    rate: float
    span_s: float
    last: float

    @property
    def rise(self) -> float:
        return self.rate * self.span_s

    def until_s(self, room: float | None) -> float:
        return math.inf if room is None else max(0, room) / self.rate


def within(points: Iterable[tuple[float, float | None]], span: Span) -> list[Point]:
    return [(t_s, y) for t_s, y in points if y is not None and span[0] <= t_s <= span[1]]


def steady_growth(points: list[Point]) -> Growth | None:
    """The growth of a curve whose floor rises in each quarter, and no slower than half by the last.

    The floor leaves out what is allocated and freed again. A rise no larger than that churn
    proves nothing.
    """
    if len(points) < _PARTS:
        return None
    start_s, span_s = points[0][0], points[-1][0] - points[0][0]
    parts: list[list[Point]] = [[] for _ in range(_PARTS)]
    for t_s, y in points:
        parts[min(_PARTS - 1, int((t_s - start_s) / (span_s or 1) * _PARTS))].append((t_s, y))
    if not all(parts):
        return None
    floors = [min(part, key=lambda point: point[1]) for part in parts]
    rises = [after[1] - before[1] for before, after in pairwise(floors)]
    total = sum(rises)
    if min(rises) <= total / 20 or total <= 0:
        return None
    rates = [(after[1] - before[1]) / (after[0] - before[0]) for before, after in pairwise(floors)]
    rate = total / (floors[-1][0] - floors[0][0])
    drops = sorted(before[1] - after[1] for before, after in pairwise(points))
    levels_off = rates[-1] < min(rates[0] / 2, rate * 3 / 4)
    if levels_off or drops[len(drops) * 9 // 10] > total:
        return None
    return Growth(rate, span_s, points[-1][1])


def training_span(trial: Trial) -> Span:
    """From the first batch to the last. Imports, set-up and shutdown lie outside it."""
    epochs = [epoch for loader in trial.loaders for epoch in loader.epochs]
    return (
        min((epoch.start_s + epoch.first_wait_s for epoch in epochs), default=0),
        max((e.start_s + e.duration_s - e.end_wait_s for e in epochs), default=0),
    )


def settled_span(trial: Trial) -> Span:
    """The training without its warm-up, in which caches fill and pools reach their size.

    That is the first epoch, unless the run has hardly gone beyond it.
    """
    start_s, end_s = training_span(trial)
    epochs = trial.loader.epochs if trial.loader else []
    if len(epochs) > 1 and epochs[1].batches * 2 >= epochs[0].batches:
        return epochs[1].start_s + epochs[1].first_wait_s, end_s
    return start_s + (end_s - start_s) / 4, end_s


def duration(seconds: float) -> str:
    """A time that is extrapolated, so in round figures."""
    for size, name in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {name}"
    return f"{seconds:.0f} s"


def pace(trial: Trial, growth: Growth, show: units.Format = units.size) -> str:
    """How fast, in the unit that a reader plans in."""
    epochs = trial.loader.epochs if trial.loader else []
    if len(epochs) < 2:
        return f"{show(growth.rate * 60)} a minute"
    return f"{show(growth.rate * (epochs[-1].start_s - epochs[-2].start_s))} an epoch"


def forecast(growth: Growth, room: float | None, limit: str) -> str:
    if room is None:
        return "It does not level off."
    return (
        f"It does not level off, and at this rate reaches {limit} in about "
        f"{duration(growth.until_s(room))}."
    )
