"""The tables of a watched run."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from repro.analysis import metrics, units
from repro.analysis.tables import sparkline, table
from repro.analysis.watched.figures import Curve, resource_curves
from repro.analysis.watched.loaders import Shown, fronts, makers, shown
from repro.records import Loader, Table, Trial

_Row = dict[str, object]


def _workers(loader: Loader) -> str:
    if not loader.workers:
        return "" if loader.workers is None else "0"
    notes = [str(loader.workers), loader.start_method, "persistent" if loader.persistent else ""]
    return ", ".join(filter(None, notes))


def _loader_row(one: Shown) -> _Row:
    loader, total = one.loader, one.total
    row: _Row = {"Loader": one.label, "Workers": _workers(loader)}
    row |= dict.fromkeys(("Batches", "Epoch", "Waiting", "First batch", "Step", "To make"), "")
    if loader.epochs:
        later = loader.epochs[1:] or loader.epochs
        size = f" of {units.size(loader.batch_bytes)}" if loader.batch_bytes else ""
        row["Batches"] = f"{total.batches:,}{size}"
    if loader.epochs and not (loader.inner and loader.parent is not None):
        row["Epoch"] = f"{loader.epoch_count:,} × {units.seconds(one.epoch_s)}"
        row["Waiting"] = units.percent(one.waiting)
        row["First batch"] = units.seconds(metrics.median(epoch.first_wait_s for epoch in later))
        row["Step"] = units.seconds(total.step_s / total.batches)
    if loader.fetched.calls:
        row["To make"] = units.seconds(one.fetch_s)
    return row


def _place_rows(trial: Trial) -> Iterator[_Row]:
    for one in makers(trial):
        for place in [place for place in one.places if place.share >= 0.03][:5]:
            yield {
                "Loader": one.number,
                "In": f"`{place.name}`",
                "Doing": place.kind,
                "Share": units.percent(place.share),
                "Per batch": units.seconds(place.share * one.fetch_s),
            }


def _curve_row(name: str, curve: Curve, show: units.Format) -> _Row:
    times_s, values = zip(*curve, strict=True)
    even = np.interp(np.linspace(times_s[0], times_s[-1], 240), times_s, values)
    return {
        "": name,
        "Over the run": sparkline(list(even), width=24),
        "Median": show(float(np.median(even))),
        "Most": show(max(values)),
        "Last": show(values[-1]),
    }


def _curve_rows(trial: Trial) -> Iterator[_Row]:
    for one in fronts(trial, 1):
        epochs = [(e.start_s + e.duration_s, e.duration_s) for e in one.epochs]
        if len(epochs) > 1:
            yield _curve_row("Epoch time", epochs, units.seconds)
        else:
            waits = [(batch.start_s, batch.wait_s) for batch in one.loader.batches]
            yield _curve_row("Wait for a batch", waits, units.seconds)
    for name, (curve, show) in resource_curves(trial).items():
        if len(curve) > 1:
            yield _curve_row(name, curve, show)


def _last_rows(trial: Trial) -> Iterator[_Row]:
    for old, new in pairwise(trial.samples[::-1][:20:2][::-1]):
        busy_s = new.cpu_s - old.cpu_s
        largest = max((use.anon_bytes or 0 for use in new.each.values()), default=0)
        yield {
            "Before the end": units.seconds(round(trial.duration_s - new.t_s, 2)),
            "Processes": new.processes,
            "Largest process": units.size(largest or None),
            "Memory left": units.size(new.available_bytes),
            "/dev/shm": units.size(new.dev_shm_bytes),
            "Open files": units.number(new.open_files),
            "CPU (cores)": f"{metrics.divide(busy_s, new.t_s - old.t_s):.1f}",
        }


def _frames(frames: Sequence[str]) -> str:
    return " ← ".join(f"`{frame}`" for frame in reversed(frames))


def _stack_rows(trial: Trial) -> Iterator[_Row]:
    roles = {process.pid: process.role for process in trial.processes}
    alike: dict[str, list[str]] = {}
    for pid, frames in sorted(trial.stacks.items()):
        alike.setdefault(_frames(frames), []).append(f"{roles.get(pid, 'process')} {pid}")
    for frames_text, names in alike.items():
        yield {"Processes": ", ".join(names), "Stack": frames_text}


def _stage_rows(trial: Trial) -> Iterator[_Row]:
    tallies = [(one.number, one.loader.stages) for one in shown(trial)]
    for label, stages in [*tallies, ("outside any", trial.stages)]:
        for name, stage in sorted(stages.items(), key=lambda item: -item[1].wall_s)[:10]:
            yield {
                "Loader": label,
                "Stage": f"`{name}`",
                "Calls": f"{stage.calls:,}",
                "Time per call": units.seconds(metrics.divide(stage.wall_s, stage.calls)),
                "CPU per call": units.seconds(metrics.divide(stage.cpu_s, stage.calls)),
            }


def _slow_rows(trial: Trial) -> Iterator[_Row]:
    for one in shown(trial):
        for fetch in one.loader.slowest[:3]:
            more = " ..." * (len(fetch.items) > 16)
            yield {
                "Loader": one.number,
                "Took": units.seconds(fetch.wall_s),
                "Mean": units.seconds(one.fetch_s),
                "Items": ", ".join(map(str, fetch.items[:16])) + more,
            }


def tables(trial: Trial) -> list[Table]:
    broke = trial.outcome in ("failed", "killed")
    frames = trial.failure.frames if trial.failure else []
    every = [
        table(
            "Loaders",
            map(_loader_row, shown(trial)),
            "Epoch and first batch are medians, without the first epoch. Step is the script's time "
            "between two batches. To make is one worker's time for one batch.",
            main=True,
        ),
        table(
            "Where the time to make a batch went",
            _place_rows(trial),
            "From samples of the loading processes' stacks.",
            main=True,
        ),
        table("Resources beside epoch time", _curve_rows(trial), main=True),
        table(
            "The last seconds",
            _last_rows(trial) if trial.failure else (),
            "A process's size is its resident private memory. Memory left is the machine's or the "
            "container's.",
            main=broke,
        ),
        table("Where it failed", [{"Innermost first": _frames(frames)}] * bool(frames)),
        table("Stacks during the last wait", _stack_rows(trial), "Innermost frame first."),
        table("Timed stages", _stage_rows(trial), "Each leaves out the stages inside it."),
        table("The slowest batches to make", _slow_rows(trial)),
    ]
    return [one for one in every if one.rows]
