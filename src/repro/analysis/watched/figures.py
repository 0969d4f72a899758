"""The figures of a watched run."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from repro.analysis import charts, metrics, units
from repro.analysis.watched.loaders import KINDS, Shown, fronts, makers
from repro.records import Figure, Panel, Sample, Series, Trial

Curve = list[tuple[float, float]]
_POINTS = 80


def _rate(trial: Trial, total: Callable[[Sample], float]) -> Curve:
    # The kernel counts in 10 ms ticks, which is too coarse for neighbouring samples.
    kept, gap_s = trial.samples[:1], max(0.4, trial.duration_s / _POINTS)
    for sample in trial.samples:
        if sample.t_s - kept[-1].t_s >= gap_s:
            kept.append(sample)
    return [
        (new.t_s, max(0, total(new) - total(old)) / (new.t_s - old.t_s))
        for old, new in pairwise(kept)
    ]


def _levels(trial: Trial, field: str) -> Curve:
    return [(s.t_s, value) for s in trial.samples if (value := getattr(s, field)) is not None]


def resource_curves(trial: Trial) -> dict[str, tuple[Curve, units.Format]]:
    return {
        "Memory (PSS)": ([(one.t_s, one.pss_bytes) for one in trial.memory], units.size),
        "CPU": (_rate(trial, lambda sample: sample.cpu_s), lambda cores: f"{cores:.1f} cores"),
        "GPU": (_levels(trial, "gpu_percent"), lambda percent: f"{percent:.0f}%"),
        "Pinned memory": (_levels(trial, "pinned_bytes"), units.size),
        "Open files": (_levels(trial, "open_files"), lambda files: f"{files:,.0f}"),
    }


def _time_panel(loaders: list[Shown]) -> Panel:
    """Each epoch at its end. With too few epochs for a curve, the time per batch."""
    by_epoch = len(loaders[0].epochs) > 2
    curves: dict[str, Curve] = {}
    for one in loaders:
        name = f"loader {one.number}" + f" ({one.loader.dataset})" * bool(one.loader.dataset)
        if by_epoch:
            rows = [(e.start_s + e.duration_s, e.duration_s, e.wait_s) for e in one.epochs]
        else:
            batches, rows = one.loader.batches, []
            size = -(-len(batches) // _POINTS) or 1
            for part in (batches[i : i + size] for i in range(0, len(batches), size)):
                wait_s = sum(batch.wait_s for batch in part) / len(part)
                step_s = sum(batch.step_s for batch in part) / len(part)
                rows.append((part[-1].start_s + part[-1].wait_s, wait_s + step_s, wait_s))
        curves[name] = [(t_s, whole_s) for t_s, whole_s, _ in rows]
        if one is loaders[0]:
            curves[charts.WAIT] = [(t_s, wait_s) for t_s, _, wait_s in rows]
    panel = charts.lines(curves, "Epoch time (s)" if by_epoch else "Time per batch (s)")
    few = max(map(len, curves.values())) <= 40
    return panel.model_copy(update={"kind": "points" if few else "lines"})


def _run_panels(trial: Trial) -> Iterator[Panel]:
    if loaders := fronts(trial):
        yield _time_panel(loaders)
    if len(trial.memory) > 1:
        yield charts.memory_split(trial)
    # PSS is read too seldom to show the last seconds, or much of a run with a large cache.
    if trial.outcome in ("failed", "killed") or len(trial.memory) < 5:
        yield from _resident_panel(trial)
    cpu = {"this command": _rate(trial, lambda sample: sample.cpu_s)}
    cpu["of that, in the kernel"] = _rate(trial, lambda sample: sample.cpu_system_s)
    if all(sample.busy_s is not None for sample in trial.samples):
        cpu["other programs"] = _rate(trial, lambda sample: sample.others_cpu_s)
    if cpu["this command"]:
        yield charts.lines(cpu, "CPU (cores)")
    if gpu := _levels(trial, "gpu_percent"):
        yield charts.lines({"busiest GPU": gpu}, "GPU busy (%)")


def _place_panels(trial: Trial) -> Iterator[Panel]:
    for one in makers(trial):
        places = [place for place in one.places if place.share >= 0.01][:8]
        series = [
            Series(
                name=kind,
                labels=[place.name for place in places],
                y=[place.share * one.fetch_s * 1e3 * (place.kind == kind) for place in places],
            )
            for kind in KINDS.values()
            if any(place.kind == kind for place in places)
        ]
        if series and one.loader.fetched.calls:
            title = f"Loader {one.label}"
            yield Panel(kind="bars", series=series, title=title, x_label="Time per batch (ms)")


def _process_panel(trial: Trial, field: str, label: str, scale: float = 1) -> Iterator[Panel]:
    roles = {process.pid: process.role for process in trial.processes}
    curves: dict[str, Curve] = {}
    for sample in trial.samples:
        most: dict[str, float] = {}
        for pid, use in sample.each.items():
            name = {"worker": "largest worker", "main": "script"}.get(roles.get(pid, ""))
            if name and (value := getattr(use, field)) is not None:
                most[name] = max(most.get(name, 0), value / scale)
        for name, value in most.items():
            curves.setdefault(name, []).append((sample.t_s, value))
    if curves:
        yield charts.lines(curves, label)


def _resident_panel(trial: Trial) -> Iterator[Panel]:
    return _process_panel(trial, "anon_bytes", "Resident private memory (MiB)", units.MIB)


def _limit_panels(trial: Trial) -> Iterator[Panel]:
    yield from _resident_panel(trial)
    yield from _process_panel(trial, "open_files", "Open files")
    for field, label in (
        ("dev_shm_bytes", "/dev/shm in use (MiB)"),
        ("available_bytes", "Memory left (MiB)"),
        ("pinned_bytes", "Pinned pool (MiB)"),
    ):
        if curve := [(t_s, value / units.MIB) for t_s, value in _levels(trial, field)]:
            yield charts.lines({"machine": curve}, label)


def _timeline(trial: Trial) -> Iterator[Panel]:
    """The latest batches, which thinning leaves whole."""
    if not (main := trial.loader):
        return
    batches = main.batches[-40:]
    from_s, to_s = batches[0].start_s, batches[-1].start_s + batches[-1].wait_s
    loaders = [
        loader.model_copy(
            update={
                "batches": batches,
                "fetches": [f for f in loader.fetches if from_s <= f.start_s <= to_s],
            }
        )
        for loader in trial.loaders
        if loader.pid == main.pid and main.number in (loader.number, loader.parent)
    ]
    panel = charts.timeline(trial.model_copy(update={"loaders": loaders}))
    for series in panel.series:
        series.x = [(t_s or 0) - from_s for t_s in series.x]
        series.y = [(t_s or 0) - from_s for t_s in series.y]
    yield panel.model_copy(update={"x_label": f"Time (s), from {from_s:,.0f} s into the run"})


def figures(trial: Trial) -> list[Figure]:
    title = "Memory and CPU over the run"
    for one in fronts(trial, 1):
        title = f"Waiting for data takes {units.percent(one.waiting)} of an epoch"
    work = "Where the time to make a batch went"
    for one in makers(trial, 1):
        top = one.places[0]
        work = f"{top.name} takes {units.percent(top.share)} of the time to make a batch"
    step_s = metrics.STEP(trial)
    note = "GPU use: not available." * (not _levels(trial, "gpu_percent"))
    every = [
        Figure(name="curves", title=title, panels=list(_run_panels(trial)), note=note, main=True),
        Figure(name="work", title=work, panels=list(_place_panels(trial))),
        Figure(
            name="timeline",
            title=f"The last batches, with steps of about {units.seconds(step_s)}",
            panels=list(_timeline(trial)),
        ),
        Figure(
            name="limits",
            title="What each process holds, and what the machine has left",
            panels=list(_limit_panels(trial)),
            note="A forked worker's resident memory includes what it still shares with the script.",
        ),
    ]
    return [figure for figure in every if figure.panels]
