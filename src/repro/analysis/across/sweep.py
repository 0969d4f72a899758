"""The points of a grid as one result: each measure against each parameter."""

import itertools
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from repro.analysis import charts, metrics, units
from repro.analysis.across import exhibits
from repro.analysis.across.matching import Entry, Group, Side, has_finished, leads, match
from repro.analysis.metrics import Metric
from repro.analysis.tables import table
from repro.records import Failure, Figure, Panel, Result, Table, Trial, Variant

DRAWN = {
    "epoch_s": metrics.EPOCH,
    "setup_s": metrics.SETUP,
    "first_batch_s": metrics.FIRST_BATCH,
    "wait_per_later_batch_s": metrics.STEADY_WAIT,
    "peak_pss_bytes": metrics.PEAK_PSS,
    "memory_above_imports_bytes": metrics.ADDED_MEMORY,
}
LISTED = DRAWN | {
    "steps_alone_s": metrics.CEILING,
    "per_sample_s": metrics.PER_SAMPLE,
    "peak_shared_bytes": metrics.PEAK_SHARED,
    "cpu_user_s": metrics.CPU_USER,
    "cpu_system_s": metrics.CPU_SYSTEM,
}
# Beyond this ratio between a panel's values, a linear axis would flatten the smaller ones.
_LOG_SPAN = 30


@dataclass(frozen=True)
class Axis:
    """A swept parameter or library. `numbers` are its values, where they are numbers."""

    name: str
    labels: Sequence[str]
    numbers: Sequence[float] | None = None


def positions(axes: Sequence[Axis]) -> list[tuple[int, ...]]:
    """Each point's index on each axis. The last axis turns fastest."""
    return list(itertools.product(*(range(len(axis.labels)) for axis in axes)))


def settings(axes: Sequence[Axis], position: Sequence[int]) -> dict[str, str]:
    return {axis.name: axis.labels[at] for axis, at in zip(axes, position, strict=True)}


def sides_of(axes: Sequence[Axis], results: Sequence[Result | None]) -> list[Side]:
    """Each point is set against the nearest earlier one that differs from it in one setting."""
    grid = positions(axes)
    index = {position: number for number, position in enumerate(grid)}

    def baseline(at: tuple[int, ...]) -> int | None:
        earlier = (
            index[(*at[:axis], value, *at[axis + 1 :])]
            for axis in reversed(range(len(at)))
            for value in reversed(range(at[axis]))
        )
        return next((n for n in earlier if (one := results[n]) and one.trials), None)

    return [
        Side(settings(axes, at), one, baseline(at)) for at, one in zip(grid, results, strict=True)
    ]


def _lines(group: Group, axis: Axis) -> dict[str, dict[float, Variant]]:
    """A line for each variant and each choice of the other settings."""
    lines: dict[str, dict[float, Variant]] = {}
    for name, entry in group.entries():
        if entry.variant and has_finished(entry.variant):
            others = dict(entry.side.settings)
            at = axis.labels.index(others.pop(axis.name))
            label = ", ".join([name, *(f"{k} {v}" for k, v in others.items())])
            lines.setdefault(label, {})[axis.numbers[at] if axis.numbers else at] = entry.variant
    return {label: dict(sorted(points.items())) for label, points in lines.items()}


def _is_wide(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) > _LOG_SPAN * min(values)


def _panels(groups: Sequence[Group], axis: Axis, metric: Metric) -> Iterator[Panel]:
    for group in groups:
        panel = charts.against(_lines(group, axis), metric, axis.name)
        known = [y for each in panel.series for y in each.y if y is not None and math.isfinite(y)]
        if known:
            panel.title, panel.log_y = group.title, _is_wide(known)
            panel.log_x = bool(axis.numbers and _is_wide(axis.numbers))
            panel.x_names = [] if axis.numbers else list(axis.labels)
            yield panel


def _figures(groups: Sequence[Group], axes: Sequence[Axis]) -> list[Figure]:
    """The main comparison's epoch has a figure to itself, small enough to drag into a comment."""
    parts = [(metrics.EPOCH, groups[:1], ""), (metrics.EPOCH, groups[1:], ", other comparisons")]
    parts += [(metric, groups, "") for metric in DRAWN.values() if metric is not metrics.EPOCH]
    return [
        Figure(
            name=f"{metric.label} {axis.name}{rest}",
            title=f"{metric.label} against {axis.name}{rest}",
            panels=panels,
            note="Median and range over processes. A variant that did not finish has no point.",
            main=not number,
        )
        for number, (metric, some, rest) in enumerate(parts)
        for axis in axes
        if len(axis.labels) > 1 and (panels := list(_panels(some, axis, metric)))
    ]


def _power(points: Mapping[float, Variant], metric: Metric) -> str:
    pairs = [(x, metric.of(variant).median) for x, variant in points.items()]
    logs = np.log([pair for pair in pairs if pair[0] > 0 and pair[1] > 0])
    return f"{np.polyfit(logs[:, 0], logs[:, 1], 1)[0]:z.2f}" if len(logs) > 2 else ""


def _growth(groups: Sequence[Group], axes: Sequence[Axis]) -> Table:
    shown = (metrics.EPOCH, metrics.ADDED_MEMORY)
    rows = [
        {"Variant": exhibits.where(label, group), "Against": axis.name}
        | {metric.label: _power(points, metric) for metric in shown}
        for axis in axes
        if axis.numbers
        for group in groups
        for label, points in _lines(group, axis).items()
        if _power(points, shown[0])
    ]
    note = "The slope of a line fitted to the logarithms: 0 is flat, 1 in proportion, 2 the square."
    return table("How it grows", rows, note)


def _points(sides: Sequence[Side], endings: Sequence[str], libraries: Sequence[str]) -> Table:
    rows = []
    for number, (side, ending) in enumerate(zip(sides, endings, strict=True), 1):
        row = {"Folder": f"`points/{number}`" if side.result else "", **side.settings}
        versions = side.result.environment.versions if side.result else {}
        imported = {k.lower().replace("_", "-"): v for k, v in versions.items()}
        for name in libraries:
            row[f"{name} as imported"] = imported.get(name, "not imported") if versions else ""
        took = units.seconds(round(side.result.duration_s)) if side.result else ""
        rows.append({**row, "Status": ending, "Took": took})
    return table("Points", rows, main=any(ending != "complete" for ending in endings))


def sweep_result(
    blank: Result,
    axes: Sequence[Axis],
    sides: Sequence[Side],
    endings: Sequence[str],
    libraries: Sequence[str],
    lead: str = "",
) -> Result:
    """`endings` say how each point ended, and `libraries` are those whose releases were chosen.

    If a comparison's title starts with `lead`, the verdict is on that comparison alone.
    """
    result, groups = exhibits.combined(blank, sides), match(sides, lead)
    led = [group for group in groups[:1] if leads(lead, group.title)]
    swept = "; ".join(f"{axis.name} {', '.join(axis.labels)}" for axis in axes)
    done = endings.count("complete")
    result.summary = {"Swept": f"{swept}. {done} of {len(sides)} points are complete."}
    result.summary |= exhibits.claim_lines(sides) | exhibits.verdict_lines(led or groups)
    if led and (others := len(exhibits.shifts(groups[1:]))):
        result.summary["Elsewhere"] = f"Changes beyond the noise in the other tables: {others}."
    failed = [
        f"{s.label} ({how})" for s, how in zip(sides, endings, strict=True) if how != "complete"
    ]
    if problems := failed + exhibits.unfinished(groups):
        result.summary["Did not finish"] = f"{exhibits.listing(problems)}."
    if failed:
        result.status = "failed"
        result.failure = Failure(kind=f"{len(failed)} of {len(sides)} points")
    points = _points(sides, endings, libraries)
    unused = [
        f"{name} in {side.label}"
        for name in libraries
        for side, row in zip(sides, points.rows, strict=True)
        if row[points.columns.index(f"{name} as imported")] == "not imported"
    ]
    if unused:
        result.summary["Never imported"] = (
            f"{exhibits.listing(unused)}: its release played no part."
        )
    against = (
        f"the {axes[0].name} before it"
        if len(axes) == 1
        else "the point that differs only as named"
    )
    tables = [exhibits.side_table(group, against) for group in groups]
    tables += [exhibits.claims(sides), _growth(groups, axes), points, exhibits.differences(sides)]
    result.tables = [each for each in tables if each.rows]
    result.figures, result.rerun = _figures(groups, axes), blank.rerun
    result.rerun += f" --lead {shlex.quote(lead)}" * len(led)
    result.duration_s = sum(side.result.duration_s for side in sides if side.result)
    return result


def _measures(trial: Trial) -> dict[str, float]:
    notes = {k: v for k, v in trial.notes.items() if type(v) in (int, float)}
    return notes | {name: metric(trial) for name, metric in LISTED.items()}


def _tidy_rows(number: int, title: str, entry: Entry) -> Iterator[list[str]]:
    for repeat, trial in enumerate(entry.variant.trials if entry.variant else ()):
        assert entry.variant
        start = [str(number), *entry.side.settings.values(), title, entry.variant.name]
        for measure, value in _measures(trial).items():
            text = f"{value:.12g}" if math.isfinite(value) else ""
            yield [*start, str(repeat), trial.outcome, measure, text]


def tidy(sides: Sequence[Side]) -> Table:
    """One row for each measure of each trial. A value that is not available is empty."""
    rows = [
        row
        for group in match(sides)
        for entries in group.variants.values()
        for number, entry in enumerate(entries, 1)
        for row in _tidy_rows(number, group.title, entry)
    ]
    fixed = ["comparison", "variant", "repeat", "outcome", "measure", "value"]
    swept = [f"swept_{name}" if name in (*fixed, "point") else name for name in sides[0].settings]
    return Table(title="measurements", columns=["point", *swept, *fixed], rows=rows)
