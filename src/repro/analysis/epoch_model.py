"""Predict an epoch's time under a DataLoader from the cost of one batch and of one step."""

import math


def predict_epoch_s(
    *,
    batches: int,
    fetch_s: float,
    step_s: float,
    workers: int,
    cores: float,
    step_uses_cpu: float = False,
    prefetch: int = 2,
    startup_s: float = 0.0,
    fetch_uses_cpu: float = True,
) -> float:
    """Play the epoch through, with the cores shared equally among whatever is running.

    `fetch_s` is the time that a batch takes with the machine to itself, and `fetch_uses_cpu` and
    `step_uses_cpu` are how many cores each then keeps busy. As in PyTorch, workers take the batches
    in turn, deliver them in order, and run at most `prefetch` each ahead of the trainer.
    """
    if not math.isfinite(fetch_s + step_s + startup_s):
        return math.nan
    if not workers:
        return batches * (fetch_s + step_s)
    making = list(range(workers))  # The batch that each worker is on.
    left_s = [fetch_s] * workers
    now_s, taken, step_left_s = startup_s, 0, 0.0
    while taken < batches or step_left_s > 0:
        if step_left_s <= 0 and making[taken % workers] > taken:
            taken, step_left_s = taken + 1, step_s
            continue
        busy = [w for w in range(workers) if making[w] < min(batches, taken + prefetch * workers)]
        stepping = step_left_s > 0
        wanted = len(busy) * fetch_uses_cpu + stepping * step_uses_cpu
        speed = cores / max(cores, wanted)
        # Only the part of a step that needs a core is slowed.
        step_speed = 1 / (1 + min(1, step_uses_cpu) * (1 / speed - 1))
        passed_s = min([left_s[w] / speed for w in busy] + [step_left_s / step_speed] * stepping)
        now_s += passed_s
        step_left_s -= passed_s * step_speed + 1e-12
        for worker in busy:
            left_s[worker] -= passed_s * speed + 1e-12
            if left_s[worker] <= 0:
                making[worker], left_s[worker] = making[worker] + workers, fetch_s
    return now_s
