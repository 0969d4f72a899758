"""Waits at every step, from what a batch costs: reading, transforming, copying or moving it."""

from repro.analysis import units
from repro.analysis.diagnosis import fixes
from repro.analysis.diagnosis.costs import (
    COLLATE,
    RECEIVE,
    SEND,
    SLOWEST_COPY_BYTES_PER_S,
    Costs,
)
from repro.analysis.diagnosis.naming import library_of, loader_name
from repro.analysis.diagnosis.spots import Part, parts
from repro.records import Finding

# A part is worth naming from this share of the making on.
LARGE = 1 / 3
# Decoding and converting to float handle a few times the bytes that they yield. A crop's
# source is far beyond that.
_WASTE = 8


def _priced(costs: Costs, share: float, finding: Finding) -> Finding:
    predicted_s = costs.predict_s(without=share)
    finding.cost_s = costs.saved_s(share)
    if not costs.loader.refills:  # The model knows nothing of a queue's stops.
        finding.predicted_epoch_s = predicted_s
    return finding


def _takes(costs: Costs, name: str, share: float) -> str:
    return (
        f"{name} takes {units.percent(share)} of the {units.seconds(costs.fetch_s)} that a batch "
        f"needs; a step takes {units.seconds(costs.step_s)}."
    )


def _handled_bytes(costs: Costs) -> tuple[float, str] | None:
    """What one item reads or holds, if that dwarfs what it yields."""
    maker = costs.maker
    if not maker.batch_bytes:
        return None
    items = max(1, maker.batch_size or 1)
    read = sorted(one.read_bytes for one in costs.fetches if one.read_bytes is not None)
    held = sorted(one.allocated_bytes for one in costs.fetches if one.allocated_bytes is not None)
    # Each item's volume is freed before the next, so a batch's peak is one item's.
    sizes = [
        (read[len(read) // 2] / items if read else 0, "reads"),
        (held[len(held) * 4 // 5] - 2 * maker.batch_bytes if held else 0, "holds"),
    ]
    most = max(sizes)
    return most if most[0] >= max(units.MIB, _WASTE * maker.batch_bytes / items) else None


def wasted_work(costs: Costs) -> Finding | None:
    whole = [part for part in parts(costs.maker, ("read", "copy")) if part.kind != "compute"]
    share, handled = sum(part.share for part in whole), _handled_bytes(costs)
    if share < LARGE or not handled:
        return None
    maker, top = costs.maker, whole[0]
    kept = (maker.batch_bytes or 0) / max(1, maker.batch_size or 1)
    copied = top.kind == "copy"
    slide = any(word in f"{maker.stages} {top}" for word in ("GridPatch", "tiff", "slide", "WSI"))
    finding = Finding(
        cause="wasted-work",
        culprit=str(top),
        evidence=f"Each item {handled[1]} {units.size(handled[0])} to yield {units.size(kept)}. "
        + _takes(costs, "Copying" if copied else "Reading", share),
        advice=f"{'Copy' if copied else 'Read'} only the part that is used.",
        fix=fixes.only_the_patch(library_of(costs.trial, maker), copied=copied, slide=slide),
    )
    return _priced(costs, share * (1 - kept / handled[0]), finding)


def slow_part(costs: Costs, part: Part) -> Finding:
    library = library_of(costs.trial, costs.maker)
    blocked = costs.fetch_cpu_s < costs.fetch_s / 2
    if part.kind == "read":
        spent = "waiting for storage" if blocked else "CPU time, for decoding and copying"
        finding = Finding(
            cause="slow-read",
            culprit=str(part),
            evidence=f"{_takes(costs, f'Reading in {part}', part.share)} Most of it is {spent}.",
            advice="Decode each file once, and keep the result in memory or on a local disk. "
            "The prediction is for reads that cost nothing.",
            fix=fixes.cache(library),
        )
    else:
        finding = Finding(
            cause="slow-transform",
            culprit=str(part),
            evidence=_takes(costs, str(part), part.share)
            + " Most of that time it is blocked, not computing." * blocked,
            advice="Crop before it: little of what it works on is used. "
            * bool(_handled_bytes(costs))
            + "Make it cheaper, run it less often, or run it once and keep the result. "
            "The prediction is for it costing nothing.",
            fix=fixes.transform(library, part.name.partition(" > ")[0]),
        )
    return _priced(costs, part.share, finding)


def batch_transfer(costs: Costs) -> Finding | None:
    """In a worker, collating is the copy into shared memory. A pipe's time shows in no stage."""
    size_bytes, epoch = costs.loader.batch_bytes, costs.epoch
    if not costs.workers or not size_bytes or not costs.fetches or costs.loader.refills:
        return None
    most_s = size_bytes / SLOWEST_COPY_BYTES_PER_S
    unqueued = costs.fetch_s / costs.fetch_wall_s if costs.fetch_wall_s else 1
    collate_s = min(most_s, costs.stage_s(COLLATE) * unqueued, costs.fetch_s)
    unseen_s = max(0, costs.epoch_s - costs.predict_s()) / epoch.batches
    piped_s = unseen_s if unseen_s < most_s and costs.foreign_cores < costs.cores / 2 else 0
    receive_s = costs.stage_s(RECEIVE)
    moving_s = collate_s + max(costs.stage_s(SEND) * unqueued, piped_s) + receive_s
    making_s = costs.fetch_s - collate_s
    # The trainer unpacks each tensor itself, so no number of workers hides that time.
    unpacks = receive_s * epoch.batches >= costs.wait_s / 2
    if not unpacks and (moving_s < making_s or moving_s * epoch.batches < costs.wait_s / 2):
        return None
    floor_s = costs.predict_s(
        without=collate_s / costs.fetch_s if costs.fetch_s else 0, moves=False
    )
    return Finding(
        cause="batch-transfer",
        culprit=loader_name(costs.loader),
        evidence=f"A batch of {units.size(size_bytes)} takes {units.seconds(making_s)} to make, "
        f"and {units.seconds(moving_s)} to move to the trainer."
        + f" Of that, the trainer spends {units.seconds(receive_s)} receiving it."
        * unpacks,
        advice="Send fewer bytes and fewer tensors, or reuse the shared buffers. "
        "Where a batch costs little to make, try no workers at all.",
        cost_s=min(costs.wait_s, max(0, costs.epoch_s - floor_s)),
        fix=fixes.transfer(costs.loader, library_of(costs.trial, costs.maker)),
    )
