"""Does the trainer wait for this loader, and which of the causes matters most?"""

import statistics

from repro.analysis import units
from repro.analysis.diagnosis import spots, stalls, work, workers
from repro.analysis.diagnosis.costs import SEND, Costs, steady_epochs
from repro.analysis.diagnosis.naming import counted, loader_name
from repro.records import Finding

# A wait counts from this share of its loader's epoch, and this share of the whole training.
_OF_EPOCH, _OF_TRAINING = 0.15, 0.1
# Less than this in all is within what a scheduler does to any process.
_LEAST_S = 0.25
# Any loader takes up to this long to fork its workers, and to hand over a batch. That counts only
# once it adds up.
_FORK_S, _HAND_OVER_S, _ADDS_UP_S = 0.15, 0.002, 3
_WHEN = {
    "worker-startup": "at the start of each epoch",
    "queue-refill": "at refills",
    "straggler": "on a few items",
}


def _matters(costs: Costs, wait_s: float) -> bool:
    trial, loader = costs.trial, costs.loader
    repeats = len(steady_epochs(loader))
    usual_s = min(_FORK_S, costs.startup_s - costs.once_s)
    usual_s += min(_HAND_OVER_S, costs.receive_s) * costs.epoch.batches
    wait_s -= usual_s * (usual_s * repeats < _ADDS_UP_S)
    share = wait_s / (wait_s + costs.epoch.step_s) if wait_s > 0 else 0
    own_s = sum(epoch.duration_s for epoch in loader.epochs)
    peers = [one for one in trial.loaders if one.pid == loader.pid and not one.inner]
    epochs = [epoch for one in peers for epoch in one.epochs]
    # Loaders that are read side by side cover the same time.
    span_s = max(e.start_s + e.duration_s for e in epochs) - min(e.start_s for e in epochs)
    training_s = min(span_s, sum(epoch.duration_s for epoch in epochs))
    if share < _OF_EPOCH or share * own_s < _OF_TRAINING * training_s:
        return False
    return wait_s * repeats >= _LEAST_S


def _gpu_is_busy(costs: Costs) -> bool:
    """While the loop waits, the GPU may still have queued work, and then nothing is lost."""
    start_s, end_s = costs.epoch.start_s, costs.epoch.start_s + costs.epoch.duration_s
    during = (sample for sample in costs.trial.samples if start_s <= sample.t_s <= end_s)
    busy = [sample.gpu_percent for sample in during if sample.gpu_percent is not None]
    # With several GPUs the reading is the busiest one's, which may be someone else's.
    return len(costs.environment.gpus) == 1 and bool(busy) and statistics.fmean(busy) >= 90


def _crowded_out(costs: Costs) -> bool:
    """Other programs hold the cores, and without them this loader would keep up."""
    if costs.foreign_cores < 0.25 or costs.idle_cores > costs.environment.cores / 2:
        return False
    crowding = costs.environment.cores / max(0.1, costs.environment.cores - costs.foreign_cores)
    alone_s = costs.predict_s(startup_s=(costs.startup_s - costs.once_s) / crowding)
    return bool(costs.fetches) and not _matters(costs, alone_s - costs.epoch.step_s)


def _unexplained(costs: Costs, parts: list[spots.Part]) -> Finding:
    if costs.fetches:
        moving_s = costs.stage_s(SEND) + costs.receive_s
        unseen_s = max(0, costs.epoch_s - costs.predict_s()) + costs.edges_s - costs.once_s
        where = (
            f"A batch takes {units.seconds(costs.fetch_s)} to make ({spots.breakdown(parts)}) and "
            f"{units.seconds(moving_s)} to hand over; a step takes {units.seconds(costs.step_s)}. "
            f"{units.seconds(unseen_s)} of the wait lie outside these: in the sampler, say, "
            "or in filling a buffer."
        )
    else:
        where = "The making of this loader's batches could not be seen."
    return Finding(
        cause="unexplained-wait",
        culprit=loader_name(costs.loader),
        evidence=f"No known cause fits. {where}",
        advice="Start with the largest part, or post this report.",
        cost_s=costs.wait_s,
    )


def _from_work(costs: Costs, parts: list[spots.Part]) -> list[Finding]:
    """What the batches cost, and whether more workers would cover that."""
    transfer, wasted = work.batch_transfer(costs), work.wasted_work(costs)
    found = [one for one in (transfer, wasted) if one]
    blocked = costs.fetch_cpu_s < costs.fetch_s / 2
    large = [
        part
        for part in parts
        if part.share >= work.LARGE
        and not (wasted and (part.kind == "read" or str(part) == wasted.culprit))
        and not (transfer and part.kind == "collate")
        # A data set that sleeps in its own lines is waiting for something unknown.
        and (part.named or part.kind == "read" or not blocked)
    ]
    found += [work.slow_part(costs, part) for part in large]
    alone = [one for one in found if (one.cost_s or 0) >= costs.wait_s / 5]
    # Of two bottlenecks side by side, neither's removal gains much by itself.
    together_s = costs.predict_s() - costs.predict_s(without=1, moves=False)
    found = alone or (found if together_s >= costs.wait_s * 2 / 3 else [])
    found.sort(key=lambda one: -(one.cost_s or 0))
    if transfer in found[:1] or not (more := workers.too_few_workers(costs)):
        return found
    # A setting goes first if idle cores can end the wait, or if no one step stands out.
    count = min(workers.best_count(costs)[0], max(1, int(costs.cores)))
    then_s = costs.predict_s(workers=count, startup_s=0)
    ends_wait = count > costs.workers and costs.epoch.step_s >= then_s * 3 / 4
    stands_out = wasted or any(part.named or part.call or part.kind == "read" for part in large)
    return [more, *found] if (ends_wait and not wasted) or not stands_out else [*found, more]


def _causes(costs: Costs, parts: list[spots.Part]) -> list[Finding]:
    refill, threads = stalls.queue_refill(costs), workers.oversubscription(costs)
    steady = _from_work(costs, parts)
    # A transform that runs now and then is slow on other items each time.
    by_chance = any(p.named and p.kind == "compute" and p.share > 0.5 for p in parts)
    slow_items = None if refill else stalls.straggler(costs, only_if_same_items=by_chance)
    if threads:
        # Threads that spin inflate every other time, so nothing else can be judged.
        steady = [threads] if workers.spins(costs) else [*steady, threads]
    if slow_items and not (threads and workers.spins(costs)):
        steady = [slow_items]
    if refill:
        # Filling in the background gains nothing where the workers can't keep up anyway.
        behind = costs.maker is not costs.loader and costs.predict_s() > 0.85 * costs.epoch_s
        first = steady[:1] if behind and by_chance and costs.workers else []
        steady = [*first, refill, *steady[len(first) :]]
    if startup := stalls.worker_startup(costs):
        ahead = [one for one in steady[:1] if (one.cost_s or 0) > (startup.cost_s or 0)]
        steady.insert(len(ahead), startup)
    return steady


def _when(costs: Costs, cause: str) -> str:
    if cause in _WHEN and not (cause == "queue-refill" and costs.edges_s > costs.wait_s / 2):
        return _WHEN[cause]
    if costs.epoch.batches > 2 and costs.epoch.first_wait_s - costs.once_s > costs.wait_s / 2:
        return _WHEN["worker-startup"]
    return "at every step" if costs.workers < 2 else "all through the epoch"


def wait_findings(costs: Costs) -> list[Finding]:
    """Most important first. The first also says how long the trainer waits, and when."""
    if not _matters(costs, costs.wait_s) or _gpu_is_busy(costs):
        return []
    parts = spots.parts(costs.maker)
    found = _causes(costs, parts)
    if _crowded_out(costs):
        # These don't rest on the model of an even load that says that it would keep up.
        found = [one for one in found if one.cause in ("queue-refill", "straggler")]
        if not found:
            return []
    found = found or [_unexplained(costs, parts)]
    first = found[0]
    first.evidence = (
        f"The trainer waits {units.percent(costs.wait_s / costs.epoch_s)} of a "
        f"{units.seconds(costs.epoch_s)} epoch for the {loader_name(costs.loader)}, "
        f"{_when(costs, first.cause)}. {first.evidence}"
    )
    if costs.foreign_cores >= max(0.5, costs.environment.cores / 4):
        first.evidence += f" Other programs kept {costs.foreign_cores:.1f} cores busy."
    if costs.fetches and first.cause != "too-few-workers":
        helps = any(one.cause == "too-few-workers" for one in found)
        # A straggler's finding has displaced the others.
        helps = helps or (first.cause == "straggler" and bool(workers.too_few_workers(costs)))
        cores = counted(costs.cores, "core")
        first.advice += f" More workers {'also help' if helps else 'will not help'} on {cores}."
    return found
