"""Waits that come in lumps: at an epoch's start, at a queue's refills, or on a few items."""

import statistics
from collections import Counter
from itertools import pairwise

from repro.analysis import units
from repro.analysis.diagnosis import fixes
from repro.analysis.diagnosis.costs import Costs
from repro.analysis.diagnosis.naming import counted, loader_name
from repro.records import Fetch, Finding

# A batch is an outlier at this many times the median: beyond what sharing a core does.
_OUTLIER = 5


def worker_startup(costs: Costs) -> Finding | None:
    startup_s, loader = costs.startup_s - costs.once_s, costs.maker
    if not costs.restarts or startup_s < costs.wait_s / 3:
        return None
    how = f" by {loader.start_method}" if loader.start_method else ""
    rebuilt = "Build the loader once, and keep" if loader.instances > 1 else "Keep"
    return Finding(
        cause="worker-startup",
        culprit=loader_name(loader),
        evidence=f"Each epoch starts {counted(costs.workers, 'worker')} anew{how}. Starting and "
        f"ending them takes {units.seconds(startup_s)}.",
        advice=f"{rebuilt} the workers between epochs. They then keep their own copy of the data "
        "set, and don't see changes made to it later.",
        cost_s=startup_s,
        predicted_epoch_s=costs.epoch_s - startup_s,
        fix=fixes.settings(loader, num_workers=costs.workers, persistent_workers=True),
    )


def _periodic_stalls(costs: Costs) -> tuple[int, float] | None:
    """The period in batches, and the stalls' time in an epoch, if they come like clockwork."""
    epoch = costs.epoch
    end_s = epoch.start_s + epoch.duration_s
    batches = [one for one in costs.loader.batches if epoch.start_s <= one.start_s < end_s]
    if len(batches) < epoch.batches:
        # Thinned: only the latest are consecutive.
        batches = costs.loader.batches[-250:]
    usual_s = statistics.median([one.wait_s for one in batches] or [0])
    stalls = [one for one in batches if one.wait_s > _OUTLIER * usual_s + costs.step_s]
    gaps = [b.index - a.index for a, b in pairwise(stalls) if a.epoch == b.epoch]
    if len(gaps) < 2 or max(gaps) - min(gaps) > 1 or min(gaps) < 3:
        return None
    return round(statistics.mean(gaps)), sum(s.wait_s for s in stalls) / len(
        batches
    ) * epoch.batches


def _first_fill(costs: Costs) -> Finding:
    filling_s = costs.edges_s - costs.startup_s
    return Finding(
        cause="queue-refill",
        culprit=costs.maker.name,
        evidence=f"The queue fills for {units.seconds(filling_s)} before an epoch's first batch.",
        advice="A smaller queue starts sooner, and mixes fewer subjects.",
        cost_s=filling_s,
        fix=f"{costs.maker.name}(..., max_bytes=max_bytes // 2)",
    )


def queue_refill(costs: Costs) -> Finding | None:
    loader, refills = costs.loader, costs.loader.refills
    if refills and refills.calls:
        waited_s = loader.total.wait_s if loader.total else sum(e.wait_s for e in loader.epochs)
        stalled_s = costs.wait_s * min(1, refills.wall_s / waited_s)
        evidence = (
            f"The queue stopped the trainer {counted(refills.calls, 'time')} to refill, for "
            f"{units.seconds(refills.wall_s / refills.calls)} each."
        )
    elif (
        costs.maker.library == "repro"
        and costs.maker.inner
        and costs.edges_s - costs.startup_s >= costs.wait_s / 2
    ):
        return _first_fill(costs)
    elif not loader.workers and (periodic := _periodic_stalls(costs)):
        stalled_s = periodic[1]
        evidence = f"Every {periodic[0]} batches the data set stops the trainer to load more."
    else:
        return None
    if stalled_s < costs.wait_s / 2:
        return None
    return Finding(
        cause="queue-refill",
        culprit=loader.dataset or loader.name,
        evidence=evidence,
        advice="Take more patches from each volume, or fill the queue while the trainer works. "
        "A longer queue only makes the stops rarer and longer.",
        cost_s=stalled_s,
        fix=fixes.refill(torchio=bool(refills)),
    )


def _unqueued_s(fetch: Fetch) -> float:
    return fetch.wall_s - (fetch.queued_s or 0)


def _suspects(slow: list[Fetch], fast: list[Fetch]) -> list[int]:
    """The fewest items that account for the slow batches, among those never in a fast one."""
    cleared = {item for fetch in fast for item in fetch.items}
    left = [set(fetch.items) - cleared for fetch in slow]
    found: list[int] = []
    while counts := Counter(item for items in left for item in items):
        most = max(counts.values())
        best = [item for item, count in counts.items() if count == most]
        together = next(items for items in left if best[0] in items)
        found += [item for item in best if item in together]
        left = [items for items in left if best[0] not in items]
    return sorted(found)


def straggler(costs: Costs, *, only_if_same_items: bool) -> Finding | None:
    fetches = [fetch for fetch in costs.fetches if not fetch.first]
    if len(fetches) < 8:
        return None
    usual_s = statistics.median(map(_unqueued_s, fetches))
    # What the workers have ready hides a shorter delay.
    least_s = max(_OUTLIER * usual_s, usual_s + costs.step_s)
    slow = [fetch for fetch in fetches if _unqueued_s(fetch) > least_s]
    excess = sum(_unqueued_s(one) - usual_s for one in slow) / sum(map(_unqueued_s, fetches))
    predicted_s = costs.predict_s(without=excess)
    saved_s = costs.saved_s(excess)
    if not slow or len(slow) * 3 > len(fetches) or saved_s < costs.wait_s / 2:
        return None
    every = {(one.pid, one.start_s): one for one in [*costs.maker.fetches, *costs.maker.slowest]}
    all_slow = [one for one in every.values() if _unqueued_s(one) > least_s and not one.first]
    fast = [one for one in every.values() if _unqueued_s(one) < least_s / 2]
    items = _suspects(all_slow, fast)
    explained = [one for one in all_slow if set(one.items) & set(items)]
    same_items = len(explained) * 4 >= len(all_slow) * 3
    if only_if_same_items and not (same_items and len(items) < len(explained)):
        return None
    listed = ", ".join(map(str, items[:12])) + (f" and {len(items) - 12} more" * (len(items) > 12))
    which = f" The slow items are among these indices: {listed}." if same_items else ""
    return Finding(
        cause="straggler",
        culprit=f"items {listed}" if same_items else loader_name(costs.maker),
        evidence=f"{len(slow)} of {len(fetches)} batches took "
        f"{units.seconds(statistics.median(map(_unqueued_s, slow)))} to make, against "
        f"{units.seconds(usual_s)} for the rest, and the others wait behind them.{which}",
        advice="Shrink or cache the slow items; the prediction is for that. Or let other batches "
        "pass them, which makes the order vary between runs.",
        cost_s=saved_s,
        predicted_epoch_s=predicted_s,
        fix=fixes.settings(
            costs.maker, num_workers=max(2, costs.workers), in_order=False, prefetch_factor=8
        ),
    )
