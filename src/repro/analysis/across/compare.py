"""Runs against the first of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from string import ascii_uppercase

from repro.analysis import charts, metrics
from repro.analysis.across import exhibits
from repro.analysis.across.matching import Group, Side, has_finished, machine, match
from repro.analysis.change import change
from repro.analysis.tables import table
from repro.errors import InputError
from repro.records import Case, Comparison, Figure, Panel, Result, Series, Table, Variant

LETTERS = ascii_uppercase
_MOST_BARS = 60


@dataclass(frozen=True)
class Compared:
    result: Result
    regressions: list[str]
    # Why a regression could not have been seen. Empty if one could.
    blind: str


def check_values(result: Result) -> None:
    """Raises `ValueError` for a time or a size that can't have been measured."""
    for trial in result.trials:
        for metric in (metrics.EPOCH, metrics.SETUP, metrics.PEAK_PSS):
            if (value := metric(trial)) < 0 or math.isinf(value):
                raise ValueError(f"{metric.label} is {value}")


def pooled(results: Sequence[Result]) -> Result:
    """Runs of one set-up as one run, with all their repeats."""
    sides = [Side({"Run": str(index)}, result) for index, result in enumerate(results)]
    if rows := exhibits.differences(sides).rows:
        raise InputError(f"they differ in {', '.join(row[0] for row in rows)}")
    merged: dict[str, dict[str, Variant]] = {}
    for comparison in (each for result in results for each in result.comparisons):
        variants = merged.setdefault(comparison.title, {})
        for one in comparison.variants:
            kept = variants.setdefault(one.name, Variant(name=one.name, step=one.step))
            # A variant is known by its last trial, so one that did not finish goes last.
            kept.trials = sorted(kept.trials + one.trials, key=lambda t: t.outcome != "finished")
    comparisons = [Comparison(title=k, variants=list(v.values())) for k, v in merged.items()]
    first = next((result for result in results if result.status != "complete"), results[0])
    return first.model_copy(update={"comparisons": comparisons})


def _regressions(sides: Sequence[Side], groups: Sequence[Group], tolerance: float) -> list[str]:
    return [
        *(
            f"{side.label} is not complete"
            for side in sides[1:]
            if side.result and side.result.status != "complete"
        ),
        *(
            f"{exhibits.where(name, group)} no longer finishes in {e.side.label} ({e.ending})"
            for group in groups
            for name, e in group.entries()
            # A cap depends on the machine, and a failure does not.
            if e.variant and has_finished(e.before) and not has_finished(e.variant)
            if e.same_machine or "cap" not in e.variant.trials[-1].outcome
        ),
        *(str(shift) for shift in exhibits.shifts(groups) if shift.change.ratio > 1 + tolerance),
    ]


def _within_runs(group: Group) -> Table:
    (first, baselines), *others = group.variants.items()
    rows = [
        {"Variant": name}
        | {
            entry.side.label: change(base.variant, entry.variant)
            for base, entry in zip(baselines, entries, strict=True)
            if base.variant and entry.variant
        }
        for name, entries in others
    ]
    note = "Both ends of each ratio were measured on one machine, so these can be compared."
    return table(f"Epoch against “{first}”, within each run", rows, note, main=True)


def _bars(group: Group, metric: metrics.Metric) -> Panel:
    """A variant's bars lie together, and each run has its colour."""
    by_run: dict[str, list[Variant]] = {}
    order = []
    for name, entry in islice(group.entries(), _MOST_BARS):
        if entry.variant:
            order.append(label := f"{name[:80]}, {entry.side.label}")
            bar = entry.variant.model_copy(update={"name": label})
            by_run.setdefault(entry.side.label, []).append(bar)
    panel = charts.bars([], metric)
    # An empty series comes first, to set the order of the rows.
    panel.series = [Series(name="", labels=order, y=[None] * len(order))]
    for run, variants in by_run.items():
        panel.series.append(
            charts.bars(variants, metric).series[0].model_copy(update={"name": run})
        )
    return panel


def _figure(group: Group, one_machine: bool) -> Figure:
    return Figure(
        name="side by side",
        title=group.title[:200],
        panels=[_bars(group, metric) for metric in (metrics.EPOCH, metrics.PEAK_PSS)],
        note="" if one_machine else "The machines differ: a shorter bar is not a speed-up.",
        main=True,
    )


def compare(results: Sequence[Result], started: str, tolerance: float) -> Compared:
    """A change for the worse is a regression once it is beyond `tolerance`, a share."""
    sides = [
        Side({"Run": letter}, result, 0 if index else None)
        for index, (letter, result) in enumerate(zip(LETTERS, results, strict=False))
    ]
    first, groups = results[0], match(sides)
    title = f"{len(results)} runs compared: {first.case.title}"
    case = Case(name="compare", title=title, thread=first.case.thread, url=first.case.url)
    blank = Result(case=case, started=started, environment=first.environment)
    result, differences = exhibits.combined(blank, sides), exhibits.differences(sides)
    differences.main = True
    differing = [f"{name} ({' → '.join(values)})" for name, *values in differences.rows]
    result.summary["Differs"] = f"{exhibits.listing(differing) or 'Nothing that is recorded'}."
    one_machine = all(machine(each.environment) == machine(first.environment) for each in results)
    if not one_machine:
        result.summary["Machines"] = (
            "Not the same, so no change between them is called faster or slower. "
            "The one described here is Run A's."
        )
    result.summary |= exhibits.claim_lines(sides) | exhibits.verdict_lines(groups)
    broken = [
        f"{s.label} ({s.result.status})"
        for s in sides
        if s.result and s.result.status != "complete"
    ]
    if endings := broken + exhibits.unfinished(groups):
        result.summary["Did not finish"] = f"{exhibits.listing(endings)}."
    tables = [differences, *(exhibits.side_table(group, "Run A") for group in groups)]
    if groups:
        result.figures = [_figure(groups[0], one_machine)]
        tables += [] if one_machine else [_within_runs(groups[0])]
    result.tables = [each for each in (*tables, exhibits.claims(sides)) if each.rows]
    blind = (exhibits.obstacles(match([sides[0], side])) for side in sides[1:])
    return Compared(result, _regressions(sides, groups, tolerance), next(filter(None, blind), ""))
