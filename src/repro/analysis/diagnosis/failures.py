"""A worker that died, and a wait that never ends."""

from repro.analysis import units
from repro.analysis.diagnosis import fixes
from repro.analysis.diagnosis.naming import loader_name, process_name
from repro.records import Environment, Finding, Loader, Trial

# A shorter silence may be a slow disk.
_HANG_S = 5
_ADVICE = {
    "SIGKILL": "SIGKILL comes from the out-of-memory killer, a job's memory limit or a person. "
    "If memory was short, use fewer workers, less prefetch or smaller items.",
    "SIGBUS": "SIGBUS means that /dev/shm is full, or that a mapped file was cut short.",
}
_CRASH = "Native code crashed or exited. Run without workers to see on which item."


def _memory_before(trial: Trial, environment: Environment, pid: int | None, end_s: float) -> str:
    alive = [one for one in trial.samples if one.t_s <= end_s]
    alive = [one for one in alive if pid in one.each and one.each[pid].anon_bytes] or alive
    if not alive:
        return ""
    last, facts = alive[-1], []
    if pid in last.each and last.each[pid].anon_bytes:
        facts.append(f"it held {units.size(last.each[pid].anon_bytes)}")
    if readings := [one for one in trial.memory if one.t_s <= last.t_s + 0.5]:
        facts.append(f"all processes held {units.size(readings[-1].unreclaimable_bytes)}")
    if last.available_bytes is not None:
        total = environment.usable_memory_bytes
        facts.append(f"{units.size(last.available_bytes)} of {units.size(total)} was available")
    kills = (trial.samples[-1].kernel or {}).get("oom_kill")
    killer = " The kernel's out-of-memory killer struck during the run." if kills else ""
    return f" Just before, {', '.join(facts)}.{killer}" if facts else killer


def worker_killed(trial: Trial, environment: Environment) -> Finding | None:
    """Workers that end with their epoch, or that their loader ends, carry no signal."""
    failure = trial.failure
    dead = [one for one in trial.processes if one.role == "worker" and one.signal]
    # Those two kinds carry the trainer's own signal.
    reported = failure and failure.kind not in ("process died", "stopped")
    if dead:
        first = min(dead, key=lambda one: one.end_s or trial.duration_s)
        pid, signal, end_s = first.pid, first.signal, first.end_s or trial.duration_s
    elif failure and reported and (failure.signal or failure.about == "worker"):
        pid, signal, end_s = None, failure.signal, trial.duration_s
    else:
        return None
    name = process_name(trial, pid) if pid else "a worker"
    return Finding(
        cause="worker-killed",
        culprit=name,
        evidence=f"After {units.seconds(end_s)}, {name} "
        + (f"was killed by {signal}." if signal else "exited unexpectedly.")
        + _memory_before(trial, environment, pid, end_s),
        advice=_ADVICE.get(signal or "", _CRASH),
        fix="DataLoader(..., num_workers=2, prefetch_factor=1)"
        if signal in _ADVICE
        else fixes.NO_WORKERS,
    )


def _stacks(trial: Trial) -> str:
    """Processes that stand at the same place share a line."""
    places: dict[str, list[int]] = {}
    for pid, frames in trial.stacks.items():
        # Where it stands, and which of the user's lines led there.
        own = [frame for frame in frames[:-1] if frame.startswith("(outside")]
        shown = [*(own or frames[:-1])[-2:], *frames[-1:]]
        places.setdefault(" < ".join(shown[::-1]), []).append(pid)
    return "".join(
        f" Stack of {', '.join(process_name(trial, pid) for pid in pids[:4])}: {place}."
        for place, pids in list(places.items())[:8]
    )


def hang(trial: Trial, loader: Loader) -> Finding | None:
    since_s, waiting_s = loader.waiting_since_s, loader.waiting_s
    if since_s is None or waiting_s is None:
        return None
    longest_s = max((one.wait_s for one in loader.batches if one.index), default=0)
    timed_out = trial.failure is not None and trial.failure.about == "timeout"
    if waiting_s < max(3 * longest_s, 0 if timed_out else _HANG_S):
        return None
    # Workers first finish the batches that they were given.
    begin_s, end_s = since_s + waiting_s / 2, since_s + waiting_s - min(0.3, waiting_s / 10)
    quiet = [one for one in trial.samples if begin_s <= one.t_s <= end_s]
    if len(quiet) < 2:
        return None
    first, last = quiet[0], quiet[-1]
    # Other ranks may spin while they wait for this one.
    own = {loader.pid} | {p.pid for p in trial.processes if p.loader and p.loader[0] == loader.pid}
    if known := own & first.each.keys() & last.each.keys():
        used_s = sum(last.each[pid].cpu_s - first.each[pid].cpu_s for pid in known)
    else:
        used_s = last.cpu_s - first.cpu_s
    busy = used_s / (last.t_s - first.t_s)
    if busy > 0.1 or (last.read_bytes or 0) - (first.read_bytes or 0) > units.MIB:
        return None
    return Finding(
        cause="hang",
        culprit=loader_name(loader),
        evidence=f"No batch came for {units.seconds(waiting_s)}, while the trainer and its "
        f"workers used {units.percent(busy)} of one core.{_stacks(trial)}",
        advice="Look at what each worker waits for. A lock or a thread pool that was in use when "
        "the workers were forked stays locked in them; spawned workers start clean.",
        fix=fixes.SPAWN if loader.workers else "",
    )
