"""Panels for figures, made from measurements. `repro.report` draws them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from repro.analysis import metrics, units
from repro.analysis.diagnosis.costs import RECEIVE, SEND
from repro.analysis.metrics import Metric
from repro.analysis.tables import typical
from repro.records import Panel, Series, Trial, Variant

_TIME = "Time since start (s)"
STEP, WAIT, LOAD = "training step", "waiting for a batch", "making a batch"
_DATASET, _TRANSFER = "the data set itself", (SEND, RECEIVE)
FIRST_WAIT = "waiting for the first batch"


def _axis(metric: Metric) -> tuple[str, float]:
    known: dict[object, tuple[str, float]] = {
        units.seconds: (" (s)", 1.0),
        units.size: (" (MiB)", units.MIB),
        units.percent: (" (%)", 0.01),
    }
    unit, scale = known.get(metric.show, ("", 1.0))
    return metric.label + unit, scale


def _spread_series(name: str, variants: Sequence[Variant], metric: Metric) -> Series:
    spreads, scale = [metric.of(variant) for variant in variants], _axis(metric)[1]
    return Series(
        name=name,
        y=[spread.median / scale for spread in spreads],
        low=[spread.low / scale for spread in spreads],
        high=[spread.high / scale for spread in spreads],
    )


def bars(variants: Iterable[Variant], metric: Metric, log: bool = False) -> Panel:
    """One bar for each variant, with the range of its trials."""
    variants = list(variants)
    series = _spread_series(metric.label, variants, metric)
    series.labels = [variant.name for variant in variants]
    return Panel(kind="bars", series=[series], x_label=_axis(metric)[0], log_x=log)


def stacked(
    variants: Iterable[Variant], parts: Mapping[str, Metric], x_label: str = "Time (s)"
) -> Panel:
    """One bar for each variant, made of the medians of `parts`."""
    variants = list(variants)
    labels = [variant.name for variant in variants]
    series = [
        Series(name=name, labels=labels, y=_spread_series(name, variants, metric).y)
        for name, metric in parts.items()
    ]
    return Panel(kind="bars", series=series, x_label=x_label)


def epoch_split(variants: Iterable[Variant]) -> Panel:
    later = Metric("", metrics.per_epoch(lambda epoch: epoch.wait_s - epoch.first_wait_s))
    parts = {STEP: metrics.CEILING, FIRST_WAIT: metrics.FIRST_BATCH, WAIT: later}
    # The median trial alone, so that the parts add up to the epoch that the tables give.
    middle = [Variant(name=variant.name, trials=[typical(variant)]) for variant in variants]
    return stacked(middle, parts, "Epoch time (s)")


def stage_split(variants: Iterable[Variant], most: int = 7) -> Panel:
    """The loader's time for one sample, by stage, wherever each ran."""
    variants = list(variants)

    def per_sample(trial: Trial) -> dict[str, float]:
        samples = sum(epoch.samples for epoch in metrics.epochs_of(trial))
        found: dict[str, float] = {}
        for loader in trial.loaders if samples else ():
            for name, stage in loader.stages.items():
                found[name] = found.get(name, 0) + stage.wall_s / samples
            # What the data set does between its transforms, such as copying a cached item.
            staged_s = sum(s.wall_s for name, s in loader.stages.items() if name not in _TRANSFER)
            found[_DATASET] = (
                found.get(_DATASET, 0) + max(0, loader.fetched.wall_s - staged_s) / samples
            )
        return found

    weights: dict[str, float] = {}
    for split in (per_sample(typical(variant)) for variant in variants):
        for name, wall_s in split.items():
            weights[name] = max(weights.get(name, 0), metrics.divide(wall_s, sum(split.values())))
    top = sorted((n for n in weights if weights[n] > 0.01), key=lambda n: -weights[n])[:most]

    def part(names: Sequence[str]) -> Metric:
        return Metric("", lambda t: sum(s for name, s in per_sample(t).items() if name in names))

    parts = {name: part([name]) for name in top}
    parts["other stages"] = part([name for name in weights if name not in top])
    return stacked(variants, parts, "Time per sample (s)")


def against(groups: Mapping[str, Mapping[float, Variant]], metric: Metric, x_label: str) -> Panel:
    """A metric against a setting: `groups[line's name][x]` is a variant."""
    series = [
        _spread_series(name, list(points.values()), metric).model_copy(update={"x": list(points)})
        for name, points in groups.items()
    ]
    return Panel(kind="points", series=series, x_label=x_label, y_label=_axis(metric)[0])


def timeline(trial: Trial, title: str = "") -> Panel:
    """What the trainer and each worker were doing. The workers of later epochs reuse the rows."""
    spans = {name: Series(name=name, y=[]) for name in (STEP, WAIT, LOAD)}

    def add(name: str, row: str, start_s: float, length_s: float) -> None:
        spans[name].labels.append(row)
        spans[name].x.append(start_s)
        spans[name].y.append(start_s + length_s)

    for batch in trial.loader.batches if trial.loader else ():
        add(WAIT, "trainer", batch.start_s, batch.wait_s)
        add(STEP, "trainer", batch.start_s + batch.wait_s, batch.step_s)
    fetches = [f for each in trial.loaders for f in each.fetches if f.pid != each.pid]
    fetches.sort(key=lambda fetch: fetch.start_s)
    last_s = {fetch.pid: fetch.start_s + fetch.wall_s for fetch in fetches}
    rows: list[int] = []
    for fetch in fetches:
        if fetch.pid not in rows:
            free = next((i for i, pid in enumerate(rows) if last_s[pid] < fetch.start_s), len(rows))
            rows[free : free + 1] = [fetch.pid]
        add(LOAD, f"worker {rows.index(fetch.pid) + 1}", fetch.start_s, fetch.wall_s)
    return Panel(kind="spans", series=list(spans.values()), title=title, x_label=_TIME)


def memory_split(trial: Trial, title: str = "") -> Panel:
    kinds = {
        "file-backed": "file_bytes",
        "private": "private_bytes",
        "shared": "shared_bytes",
        "shared, in flight": "in_flight_bytes",
    }
    series = [
        Series(
            name=name,
            x=[memory.t_s for memory in trial.memory],
            y=[round(getattr(memory, field) / units.MIB, 1) for memory in trial.memory],
        )
        for name, field in kinds.items()
    ]
    return Panel(kind="areas", series=series, title=title, x_label=_TIME, y_label="PSS (MiB)")


def lines(curves: Mapping[str, Iterable[tuple[float, float | None]]], y_label: str) -> Panel:
    series = []
    for name, curve in curves.items():
        points = [(x, round(y, 6)) for x, y in curve if y is not None and math.isfinite(y)]
        series.append(Series(name=name, x=[x for x, _ in points], y=[y for _, y in points]))
    return Panel(kind="lines", series=series, x_label=_TIME, y_label=y_label)


def _typical(variants: Iterable[Variant]) -> dict[str, Trial]:
    return {variant.name: typical(variant) for variant in variants if variant.trials}


def memory_curves(variants: Iterable[Variant]) -> Panel:
    curves = {
        name: [(memory.t_s, memory.pss_bytes / units.MIB) for memory in trial.memory]
        for name, trial in _typical(variants).items()
    }
    panel = lines(curves, "PSS (MiB)")
    # PSS is read only now and then. Few readings are marked, so that a line is not taken for more.
    if max(map(len, curves.values()), default=0) <= 40:
        panel.kind = "points"
    return panel


def epoch_curves(variants: Iterable[Variant]) -> Panel:
    """Each epoch's time, at the moment that it ended, so that it lines up with the other curves."""
    curves = {
        name: [(e.start_s + e.duration_s, e.duration_s) for e in metrics.epochs_of(trial)]
        for name, trial in _typical(variants).items()
    }
    return lines(curves, "Epoch time (s)").model_copy(update={"kind": "points"})


def cpu_curves(variants: Iterable[Variant], system: bool = False) -> Panel:
    """Cores kept busy by the whole tree, or by its time in the kernel alone."""

    def curve(trial: Trial) -> Iterable[tuple[float, float]]:
        # The kernel counts in 10 ms ticks, which is too coarse for neighbouring samples.
        for old, new in pairwise(trial.samples[:: max(3, len(trial.samples) // 60)]):
            busy_s = new.cpu_system_s - old.cpu_system_s
            busy_s += 0 if system else new.cpu_user_s - old.cpu_user_s
            yield new.t_s, metrics.divide(busy_s, new.t_s - old.t_s)

    curves = {name: curve(trial) for name, trial in _typical(variants).items()}
    return lines(curves, "System CPU (cores)" if system else "CPU (cores)")


def counter_curves(
    variants: Iterable[Variant], field: str, y_label: str, scale: float = 1
) -> Panel:
    """Any field of `Sample` over time, such as `gpu_percent`, divided by `scale`."""
    curves = {
        name: [(s.t_s, v / scale) for s in trial.samples if (v := getattr(s, field)) is not None]
        for name, trial in _typical(variants).items()
    }
    return lines(curves, y_label)
