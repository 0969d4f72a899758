"""Two limits that a run can meet with memory to spare: /dev/shm, and a process's open files."""

import numpy as np

from repro.analysis import units
from repro.analysis.diagnosis import curves, fixes
from repro.analysis.diagnosis.memory import LEAST_BYTES, room_bytes
from repro.analysis.diagnosis.naming import process_name
from repro.records import Environment, Finding, Process, Trial

_NEARLY_FULL = 0.8
# More than a library opens by itself while it settles.
_LEAST_FILES = 32


def failed_on(trial: Trial, what: str) -> bool:
    return trial.failure is not None and trial.failure.about == what


def _in_flight_bytes(trial: Trial) -> int:
    """What the loaders may rightly hold in shared memory: their prefetch, and the batch in use."""
    return sum(
        (one.batch_bytes or 0) * ((one.workers or 0) * (one.prefetch or 2) + 2)
        for one in trial.loaders
        if one.workers
    )


def shared_memory_limit(trial: Trial, environment: Environment) -> Finding | None:
    """/dev/shm is the whole machine's, so only what these processes hold in it counts."""
    limit = environment.dev_shm_bytes
    used = [(one.t_s, one.dev_shm_bytes) for one in trial.samples if one.dev_shm_bytes is not None]
    if not limit or not used:
        return None
    peak = max(size for _, size in used)
    held = [(one.t_s, one.shared_bytes + one.in_flight_bytes) for one in trial.memory]
    span = curves.settled_span(trial)
    growth = curves.steady_growth(curves.within(used, span))
    before = min(size for _, size in used)
    # Readings of what they hold are rare, so each is set against the machine's rise until then.
    times_s, sizes = [t_s for t_s, _ in used], [size for _, size in used]
    rises = [(size, float(np.interp(t_s, times_s, sizes)) - before) for t_s, size in held]
    is_ours = any(size >= rise / 2 and rise >= LEAST_BYTES for size, rise in rises)
    if growth and not (is_ours and growth.rise >= max(LEAST_BYTES, _in_flight_bytes(trial))):
        growth = None
    ours = max((size for _, size in held), default=0)
    full = peak >= _NEARLY_FULL * limit and ours >= (limit - peak) / 2
    bus_error = any(one and one.signal == "SIGBUS" for one in [trial.failure, *trial.processes])
    # A batch that did not fit is gone before any sample sees it.
    failed = failed_on(trial, "shared memory") or (
        bus_error and peak + _in_flight_bytes(trial) >= _NEARLY_FULL * limit
    )
    if not (growth or full or failed):
        return None
    evidence = f"/dev/shm held up to {units.size(peak)} of its {units.size(limit)}."
    evidence += " The run failed for want of shared memory." * failed
    if growth:
        room = min(limit - growth.last, room_bytes(trial) or limit)
        return Finding(
            cause="shared-memory-limit",
            culprit=process_name(trial, trial.loader.pid) if trial.loader else "",
            evidence=f"{evidence} It grows by {curves.pace(trial, growth)}. "
            + curves.forecast(growth, room, "its limit or the end of memory"),
            advice="A tensor from a worker stays in /dev/shm as long as anything refers to it. "
            "Look for batches, or parts of them, that the loop keeps.",
            fix=fixes.KEEP_A_COPY,
        )
    return Finding(
        cause="shared-memory-limit",
        culprit="/dev/shm",
        evidence=f"{evidence} Batches on their way need up to "
        f"{units.size(_in_flight_bytes(trial) or None)}.",
        advice="Make /dev/shm larger, or keep fewer and smaller batches on their way.",
        fix=fixes.MORE_SHM + "DataLoader(..., num_workers=2, prefetch_factor=1)",
    )


def _descriptors(trial: Trial, process: Process, limit: int | None) -> tuple[float, Finding] | None:
    """A finding, with the share of its limit that the process has used."""
    pid = process.pid
    counts = [(s.t_s, s.each[pid].open_files) for s in trial.samples if pid in s.each]
    counts = [(t_s, count) for t_s, count in counts if count]
    if not counts or not limit:
        return None
    peak = max(count for _, count in counts)
    growth = curves.steady_growth(curves.within(counts, curves.settled_span(trial)))
    if growth and growth.rise < max(_LEAST_FILES, growth.last / 4):
        growth = None
    failed = failed_on(trial, "open files")
    if not (growth or failed or peak >= _NEARLY_FULL * limit):
        return None
    name = process_name(trial, pid)
    evidence = f"Open files in {name} reached {peak:,}, of a limit of {limit:,}."
    if failed:
        evidence += " The run then failed for want of them."
    elif growth:
        pace = curves.pace(trial, growth, lambda count: units.number(round(count)))
        outlook = curves.forecast(growth, limit - growth.last, "the limit")
        evidence += f" They grow by {pace}. {outlook}"
    receives = any(one.pid == pid and one.workers for one in trial.loaders)
    return peak / limit, Finding(
        cause="descriptor-leak",
        culprit=name,
        evidence=evidence,
        advice="Each tensor from a worker holds a file open while anything refers to it. Keep "
        "copies, and close what the loop opens. A higher `ulimit -n` only buys time."
        if receives
        else "Close each file that the data set opens. A higher `ulimit -n` only buys time.",
        fix=fixes.KEEP_A_COPY if receives else fixes.CLOSE,
    )


def descriptor_leak(trial: Trial, environment: Environment) -> Finding | None:
    each = (
        _descriptors(trial, process, process.open_files_limit or environment.open_files_limit)
        for process in trial.processes
    )
    return max(filter(None, each), key=lambda found: found[0], default=(0, None))[1]


def nearest_first(
    trial: Trial, environment: Environment, shared: Finding | None, files: Finding | None
) -> list[Finding | None]:
    """Kept batches use up both limits. The one of which more has gone ends the run."""
    sizes = [one.dev_shm_bytes or 0 for one in trial.samples] or [0]
    of_shm = (max(sizes) - sizes[0]) / max(1, (environment.dev_shm_bytes or 0) - sizes[0])
    own_limits = (one.open_files_limit for one in trial.processes)
    limit = min(filter(None, [*own_limits, environment.open_files_limit]), default=1)
    of_files = max((one.open_files or 0 for one in trial.samples), default=0) / limit
    return [files, shared] if of_files > of_shm else [shared, files]
