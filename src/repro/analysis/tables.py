"""Tables of comparisons."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from repro.analysis import metrics
from repro.analysis.change import change
from repro.analysis.metrics import Metric
from repro.records import Comparison, Table, Trial, Variant

DEFAULT_METRICS = (
    metrics.EPOCH,
    metrics.CEILING,
    metrics.SETUP,
    metrics.FIRST_BATCH,
    metrics.STEADY_WAIT,
    metrics.PEAK_PSS,
)
_BLOCKS = "▁▂▃▄▅▆▇█"


def table(
    title: str, rows: Iterable[Mapping[str, object]], note: str = "", main: bool = False
) -> Table:
    """A table from one mapping a row. Format the values with `repro.analysis.units`."""
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[str(row.get(column, "")) for column in columns] for row in rows]
    return Table(title=title, columns=columns, rows=cells, note=note, main=main)


def sparkline(values: Sequence[float], width: int = 8, top: float | None = None) -> str:
    """Blocks from zero to `top` or the largest value. Each shows its stretch's peak."""
    top = top or max(values, default=0)
    if len(values) < 2 or not top > 0:
        return ""
    peaks = [part.max() for part in np.array_split(np.asarray(values), min(width, len(values)))]
    return "".join(_BLOCKS[round(7 * max(0, peak) / top)] for peak in peaks)


def typical(variant: Variant) -> Trial:
    """The trial with the median epoch time, or the last if none finished."""
    trials = sorted(variant.finished, key=metrics.EPOCH)
    return trials[len(trials) // 2] if trials else variant.trials[-1]


def outcome(trial: Trial) -> str:
    if trial.outcome.endswith("cap"):
        return f"stopped at the {trial.outcome}"
    details = filter(None, (trial.failure.kind, trial.failure.signal) if trial.failure else ())
    return ": ".join(filter(None, (trial.outcome, ", ".join(details))))


def _curve(metric: Metric, trial: Trial) -> list[float]:
    if metric is metrics.STEADY_WAIT and trial.loader:
        return [batch.wait_s for batch in trial.loader.batches]
    if metric in (metrics.PEAK_PSS, metrics.ADDED_MEMORY) and len(trial.memory) > 1:
        times_s, used = zip(*((m.t_s, m.pss_bytes) for m in trial.memory), strict=True)
        return list(np.interp(np.linspace(0, times_s[-1], 200), times_s, used))
    return []


def _sparklines(metric: Metric, variants: Sequence[Variant]) -> dict[str, str]:
    curves = {variant.name: _curve(metric, typical(variant)) for variant in variants}
    top = max((value for curve in curves.values() for value in curve), default=0)
    return {name: sparkline(curve, top=top) for name, curve in curves.items()}


def _other_cores(trials: Iterable[Trial]) -> float:
    """How many of the usable cores other programs kept busy, on average."""
    lasts = [trial.samples[-1] for trial in trials if trial.samples]
    others_s = sum(sample.others_cpu_s for sample in lasts)
    return metrics.divide(others_s, sum(sample.t_s for sample in lasts))


def comparison_table(
    comparison: Comparison,
    shown: Sequence[Metric] = DEFAULT_METRICS,
    against: str | Mapping[str, str] | None = None,
    main: bool = False,
) -> Table:
    """A row for each variant, judged on the first metric.

    `against` names the baseline (by default the first variant), or maps variants to their own.
    """
    variants = [variant for variant in comparison.variants if variant.trials]
    rows, curves = [], set()
    sparklines = {metric: _sparklines(metric, variants) for metric in shown}
    for variant in variants:
        if isinstance(against, Mapping):
            baseline = against.get(variant.name, variant.name)
        else:
            baseline = against or variants[0].name
        row = {"Variant": variant.name, shown[0].label: "", "Change": "baseline"}
        if variant.trials[-1].outcome != "finished":
            row["Change"] = outcome(variant.trials[-1])
        elif baseline != variant.name:
            row["Change"] = str(change(comparison[baseline], variant, shown[0]))
            row["Change"] += f" vs {baseline}" * isinstance(against, Mapping)
        for metric in shown:
            spread, curve = metric.of(variant), sparklines[metric][variant.name]
            text = spread.full if metric is shown[0] else str(spread)
            bound = "over " if spread.values and not variant.finished else ""
            row[metric.label] = (
                f"{bound}{text} {curve}".strip() if variant.finished or bound else ""
            )
            if curve:
                is_wait = metric is metrics.STEADY_WAIT
                curves.add("the wait at each batch" if is_wait else "memory over time")
        rows.append({**row, "n": len(variant.finished)})
    steps = dict.fromkeys(variant.step for variant in variants)
    note = f"Median (range) over n processes. Step: {'; '.join(steps)}."
    if curves:
        note += f" Bars show {' and '.join(sorted(curves, reverse=True))}, on one scale a column."
    if (others := _other_cores(t for variant in variants for t in variant.trials)) > 0.5:
        note += f" Other programs kept {others:.1f} cores busy meanwhile, which may skew the times."
    return table(comparison.title, rows, note, main)
