"""Name the cause of a slow or growing pipeline from its measurements alone."""

from repro.analysis.diagnosis import draws, failures, limits, memory
from repro.analysis.diagnosis.costs import Costs
from repro.analysis.diagnosis.waits import wait_findings
from repro.records import Environment, Finding, Trial


def _waits(trial: Trial, environment: Environment) -> list[Finding]:
    """Each loader on its own, the one that costs the run most first."""
    fed = [one for one in trial.loaders if one.epochs and not one.inner]
    fed.sort(key=lambda loader: -sum(epoch.wait_s for epoch in loader.epochs))
    found, judged = [], set()
    for loader in fed:
        own = wait_findings(Costs(trial, environment, loader))
        # Ranks run the same loaders, and the worst speaks for all.
        key = loader.number, loader.dataset, tuple(one.cause for one in own[:1])
        if loader.rank is None or key not in judged:
            found += own
        judged.add(key)
    return found


def diagnose(trial: Trial, environment: Environment) -> list[Finding]:
    """Most important first: what ended the run, what will end or spoil it, then what slows it.

    A healthy pipeline has no finding. Neither has a trial in which no loader was seen.
    """
    if not trial.loaders:
        return []
    killed = failures.worker_killed(trial, environment)
    # A dead worker is reason enough for a silence.
    hangs = [] if killed else [failures.hang(trial, loader) for loader in trial.loaders]
    shared = limits.shared_memory_limit(trial, environment)
    files = limits.descriptor_leak(trial, environment)
    repeats = (draws.duplicate_augmentation(trial, loader) for loader in trial.loaders)
    repeated = {one.evidence: one for one in repeats if one}
    bus_error = killed is not None and "SIGBUS" in killed.evidence
    ranked = [
        files if limits.failed_on(trial, "open files") else None,
        shared if limits.failed_on(trial, "shared memory") or bus_error else None,
        killed,
        next(filter(None, hangs), None),
        memory.pinned_growth(trial),
        memory.memory_leak(trial),
        *limits.nearest_first(trial, environment, shared, files),
        memory.copy_on_write(trial),
        memory.memory_pressure(trial, environment),
        *repeated.values(),
        *_waits(trial, environment),
        None if repeated else draws.ranks_draw_alike(trial),
    ]
    return list({id(finding): finding for finding in ranked if finding}.values())
