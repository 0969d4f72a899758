"""Workers against cores: too few of them, or more threads than there are cores."""

import math

from repro.analysis import units
from repro.analysis.diagnosis import fixes
from repro.analysis.diagnosis.costs import Costs
from repro.analysis.diagnosis.naming import counted, loader_name
from repro.records import Finding

# The smallest count of workers within this factor of the best is the one to recommend.
_NEAR = 1.05
# These pools spin while they wait for each other, so a thread without a core stalls the rest.
_SPINNING = ("torch", "OpenMP", "OpenBLAS", "MKL", "numba")


def best_count(costs: Costs) -> tuple[int, float]:
    """The workers to recommend, and the epoch with them. Blocked workers need no core."""
    each = max(0.25, min(1, costs.fetch_cpu_s / costs.fetch_s)) if costs.fetch_s else 1
    most = min(64, max(costs.workers, math.ceil(costs.cores / each)))
    counts = {n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, most) if costs.workers < n <= most}
    epochs_s = {costs.workers: costs.predict_s()}
    # Workers that are kept pay for their start only once.
    epochs_s |= {count: costs.predict_s(workers=count, startup_s=0) for count in sorted(counts)}
    best_s = min(epochs_s.values())
    return next((count, s) for count, s in epochs_s.items() if s <= best_s * _NEAR)


def too_few_workers(costs: Costs) -> Finding | None:
    if costs.maker.workers is None or not costs.fetch_s:
        return None
    count, epoch_s = best_count(costs)
    saved_s = min(costs.predict_s(startup_s=0), costs.epoch_s) - epoch_s
    if count == costs.workers or saved_s < costs.epoch_s / 8 or saved_s < costs.wait_s / 5:
        return None
    return Finding(
        cause="too-few-workers",
        culprit=loader_name(costs.maker),
        evidence=f"With {counted(costs.workers, 'worker')}, the training keeps "
        f"{costs.own_cores:.1f} of {counted(costs.environment.cores, 'core')} busy. A batch takes "
        f"{units.seconds(costs.fetch_s)} to make, and a step {units.seconds(costs.step_s)}.",
        advice=f"Use {counted(count, 'worker')}, kept between epochs.",
        cost_s=saved_s,
        predicted_epoch_s=epoch_s,
        fix=fixes.workers(costs.maker, count),
    )


def pools(costs: Costs) -> dict[str, int]:
    """The workers' thread pools that have more than one thread."""
    pids = {fetch.pid for fetch in costs.fetches}
    sizes = (one.threads for one in costs.trial.processes if one.pid in pids)
    return {name: size for each in sizes for name, size in each.items() if size > 1}


def spins(costs: Costs) -> bool:
    """Whether the pool at work is one that burns its cores while it waits."""
    called = " ".join(f"{spot.call} {' '.join(spot.path)}" for spot in costs.maker.profile)
    found = pools(costs)
    sleeping = [name for name in found if name not in _SPINNING]
    # TorchIO resamples through SimpleITK.
    at_work = any(name in called or name == "SimpleITK" for name in sleeping)
    return any(name in _SPINNING for name in found) and not at_work


def oversubscription(costs: Costs) -> Finding | None:
    """A large pool that sleeps is harmless: its threads must be seen to run, and to queue."""
    own = costs.share_of_fetch(lambda fetch: fetch.own_cpu_s)
    queued = costs.share_of_fetch(lambda fetch: fetch.queued_s) or 0
    whole = costs.share_of_fetch(lambda one: None if one.own_cpu_s is None else one.cpu_s)
    found = pools(costs)
    if not own or not whole or not found or not costs.workers:
        return None
    name, threads = max(found.items(), key=lambda pool: pool[1])
    in_pools = 1 - own / whole
    if costs.workers * threads <= costs.cores or in_pools < 0.25 or queued < 0.25:
        return None
    return Finding(
        cause="thread-oversubscription",
        culprit=", ".join(pool for pool in found if found[pool] == threads) or name,
        evidence=f"{counted(costs.workers, 'worker')} with {threads} threads each share "
        f"{counted(costs.cores, 'core')}. Pool threads use {units.percent(in_pools)} of the "
        f"workers' CPU time, and a worker waits for a core {units.percent(queued)} of the time.",
        advice="Give each worker one thread. The cost is at most the figure given.",
        cost_s=min(costs.wait_s, costs.epoch_s * max(queued, in_pools)),
        fix=fixes.one_thread(list(found)),
    )
