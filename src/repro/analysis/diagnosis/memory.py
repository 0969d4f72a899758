"""Memory that grows: a leak, pages copied after a fork, the pinned pool, a machine run short."""

import statistics
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from repro.analysis import units
from repro.analysis.diagnosis import curves, fixes
from repro.analysis.diagnosis.curves import Growth
from repro.analysis.diagnosis.naming import counted, loader_of, process_name
from repro.analysis.drift import SLOWER
from repro.records import Environment, Epoch, Finding, Loader, Process, Sample, Trial

# glibc keeps freed blocks of up to this size, so less can be the allocator settling.
LEAST_BYTES = 32 * units.MIB
# Any forked interpreter copies some of its own objects, and more with more imports.
_INTERPRETER_BYTES = (64 * units.MIB, 160 * units.MIB)
_DAY_S = 86400
_RECLAIM = ("allocstall", "pgscan_direct", "pswpin", "pswpout", "workingset_refault")


def room_bytes(trial: Trial) -> int | None:
    """What the run could still take when its last batch came."""
    end_s = curves.training_span(trial)[1]
    points = curves.within(((s.t_s, s.available_bytes) for s in trial.samples), (0, end_s))
    return int(points[-1][1]) if points else None


def _own_curve(trial: Trial, pid: int) -> list[tuple[float, float | None]]:
    return [(one.t_s, one.each[pid].anon_bytes) for one in trial.samples if pid in one.each]


def _leak(trial: Trial, process: Process) -> Growth | None:
    start_s, end_s = curves.settled_span(trial)
    points = [(t_s, y) for t_s, y in _own_curve(trial, process.pid) if y]
    if process.role == "worker" and points and points[0][0] > start_s - 1:
        # A new worker warms up too.
        start_s = max(start_s, points[0][0] + (points[-1][0] - points[0][0]) / 5)
    growth = curves.steady_growth(curves.within(points, (start_s, end_s)))
    largest = max((loader.batch_bytes or 0 for loader in trial.loaders), default=0)
    # A heap that large temporaries pass through fragments to a few times their size.
    fetches = (one for loader in trial.loaders for one in loader.fetches if one.pid == process.pid)
    largest = max([largest, *(fetch.allocated_bytes or 0 for fetch in fetches if not fetch.first)])
    if not growth or growth.rise < max(LEAST_BYTES, 4 * largest):
        return None
    harmless = growth.rise < growth.last / 20 and growth.until_s(room_bytes(trial)) > _DAY_S
    return None if harmless else growth


def memory_leak(trial: Trial) -> Finding | None:
    leaks = [
        (process, growth)
        for process in trial.processes
        if process.role != "template" and (growth := _leak(trial, process))
    ]
    if not leaks:
        return None
    process, most = max(leaks, key=lambda leak: leak[1].rise)
    middle_s = (process.start_s + (process.end_s or trial.duration_s)) / 2
    beside = [g for p, g in leaks if p.start_s <= middle_s <= (p.end_s or trial.duration_s)]
    together = Growth(sum(growth.rate for growth in beside), most.span_s, most.last)
    name, worker = process_name(trial, process.pid), process.role == "worker"
    loader = loader_of(trial, process)
    epochs = len(trial.loader.epochs) if trial.loader else 0
    if loader and loader.persistent is False and epochs > 1:
        outlook = "It does not level off until the worker ends with its epoch."
    else:
        outlook = curves.forecast(together, room_bytes(trial), "the end of memory")
    others = f" So does that of {counted(len(beside) - 1, 'other process')}." * (len(beside) > 1)
    caveat = " A cache that is still filling in the first epoch looks the same." * (epochs < 2)
    return Finding(
        cause="memory-leak",
        culprit=name,
        evidence=f"The private memory of {name} grows by {curves.pace(trial, most)}, and has "
        f"reached {units.size(most.last)}.{others} {outlook}{caveat}",
        advice="Look for a list or a cache in the data set or a transform that is only added to."
        if worker
        else "Look for tensors that the loop keeps, or a list in the data set that only grows.",
        fix=fixes.WORKER_LEAK if worker else fixes.TRAINER_LEAK,
    )


def _copied(trial: Trial, worker: Process) -> tuple[float, float] | None:
    """Bytes that became the worker's own without being allocated by it, and what it inherited.

    A copied page counts in USS, and leaves the resident size as it was.
    """
    pid = worker.pid
    own = [(t_s, y) for t_s, y in _own_curve(trial, pid) if y]
    parent = dict(_own_curve(trial, worker.parent or -1))
    if not own or not (parent_bytes := parent.get(own[0][0])):
        return None
    inherited = min(parent_bytes, own[0][1])
    readings = [(one.t_s, one.uss_bytes.get(pid)) for one in trial.memory]
    readings += [(one.t_s, one.each[pid].uss_bytes) for one in trial.samples if pid in one.each]
    # When the trainer ends or frees its data, the last process to hold a page has it to itself.
    copied = []
    for t_s, uss in curves.within(readings, (0, curves.training_span(trial)[1])):
        if around := [y for at_s, y in own if abs(at_s - t_s) < 0.3]:
            copied.append((t_s, uss - (max(around) - inherited)))
    return (max(copied)[1], inherited) if copied else None


def _passing_bytes(loader: Loader) -> int:
    """What a worker's USS may hold for a moment, between two readings of its resident size."""
    temporaries = max((fetch.allocated_bytes or 0 for fetch in loader.fetches), default=0)
    return temporaries + (loader.batch_bytes or 0) * (loader.prefetch or 2)


def copy_on_write(trial: Trial) -> Finding | None:
    large = []
    for loader in (one for one in trial.loaders if one.start_method in ("fork", None)):
        workers = (one for one in trial.processes if one.loader == (loader.pid, loader.number))
        passing = _passing_bytes(loader)
        for copied, inherited in filter(None, (_copied(trial, worker) for worker in workers)):
            if copied - passing >= np.clip(inherited / 6, *_INTERPRETER_BYTES):
                large.append((copied, inherited, loader))
    if not large:
        return None
    copied, inherited, loader = max(large, key=lambda one: one[0])
    count = loader.workers or 1
    return Finding(
        cause="copy-on-write",
        culprit=loader.dataset or loader.name,
        evidence=f"A forked worker turned {units.size(copied)} of the {units.size(inherited)} that "
        f"it shared with the trainer into a private copy, without allocating it: "
        f"{units.size(copied * count)} for {counted(count, 'worker')}. It levels off once every "
        f"object has been read, at {units.size(inherited * count)} at most.",
        advice="Reading a Python object writes its reference count, which copies its page. "
        "Hold long lists and dictionaries as arrays.",
        fix=fixes.PACKED,
    )


def pinned_growth(trial: Trial) -> Finding | None:
    """The pool rises in steps, one block at a time, and never falls."""
    span = curves.settled_span(trial)
    points = curves.within(((one.t_s, one.pinned_bytes) for one in trial.samples), span)
    steps = [after for before, after in pairwise(points) if after[1] > before[1]]
    if len(steps) < 2 or steps[-1][0] < (span[0] + span[1]) / 2:
        return None
    (start_s, first), (end_s, last) = points[0], points[-1]
    if last - first < max(4 * LEAST_BYTES, first / 4):
        return None
    growth = Growth((last - first) / (end_s - start_s), end_s - start_s, last)
    active = max(one.pinned_active_bytes or 0 for one in trial.samples)
    return Finding(
        cause="pinned-growth",
        culprit="the pinned host pool",
        evidence=f"After the warm-up the pinned pool grew from {units.size(first)} to "
        f"{units.size(last)}, of which at most {units.size(active)} was in use at once. "
        + curves.forecast(growth, room_bytes(trial), "the end of memory"),
        advice="PyTorch keeps blocks for each size of batch, so the pool stops growing only when "
        "every size has been seen. Give batches one size, or don't pin them.",
        fix=fixes.PINNED,
    )


def _per_epoch(trial: Trial, epochs: list[Epoch], read: Callable[[Sample], float]) -> float:
    times_s, totals = [one.t_s for one in trial.samples], list(map(read, trial.samples))
    spans = ((epoch.start_s, epoch.start_s + epoch.duration_s) for epoch in epochs)
    return statistics.median(float(np.ptp(np.interp(span, times_s, totals))) for span in spans)


def memory_pressure(trial: Trial, environment: Environment) -> Finding | None:
    """The kernel's counters cover the whole machine, so the run itself must be seen to pay."""
    every = trial.loader.epochs if trial.loader else []
    epochs = [epoch for epoch in every if epoch.batches == every[0].batches]
    if len(epochs) < 3 or not trial.samples:
        return None
    early, late = [min(epochs[:2], key=lambda e: e.duration_s)], epochs[-(len(epochs) // 3) :]
    early_s, late_s = early[0].duration_s, statistics.median(e.duration_s for e in late)

    def more(read: Callable[[Sample], float]) -> float:
        return _per_epoch(trial, late, read) - _per_epoch(trial, early, read)

    def counter(name: str) -> float:
        return more(lambda sample: (sample.kernel or {}).get(name, 0))

    risen = {name: n for name in (*_RECLAIM, "compact_stall") if (n := counter(name)) >= 1}
    stalled_s = counter("pressure_memory_us") / 1e6
    if not any("pressure_memory_us" in (one.kernel or {}) for one in trial.samples):
        # Without the kernel's own figure: time in the kernel, and a fast disk's for each fault.
        stalled_s = more(lambda s: s.cpu_system_s + (s.major_faults or 0) * 1e-4)
        stalled_s *= sum(risen.values()) >= 100
    if late_s < SLOWER * early_s or not risen or stalled_s < (late_s - early_s) / 4:
        return None
    compaction = set(risen) == {"compact_stall"}
    counts = ", ".join(f"{name} by {units.number(round(count))}" for name, count in risen.items())
    total = environment.usable_memory_bytes
    return Finding(
        cause="memory-pressure",
        culprit="compaction" if compaction else "swap" if "pswpin" in risen else "reclaim",
        evidence=f"Epochs slowed from {units.seconds(early_s)} to {units.seconds(late_s)}, with "
        f"{units.seconds(stalled_s)} more of each lost to memory stalls. Per epoch the kernel's "
        f"counters rose: {counts}. {units.size(room_bytes(trial))} of {units.size(total)} was "
        "available at the end.",
        advice="Try without NumPy's huge pages, and keep that only if it is faster."
        if compaction
        else "Hold less in memory: a smaller cache, smaller types, fewer workers, no pinning.",
        cost_s=late_s - early_s,
        fix="# NUMPY_MADVISE_HUGEPAGE=0 python train.py"
        if compaction
        else "DataLoader(..., num_workers=2, prefetch_factor=1, pin_memory=False)",
    )
