"""A model of PyTorch's pool of pinned host memory. It gives sizes, and says nothing about time.

The allocator keeps the blocks that it has pinned, and never splits or merges them. Releases differ
in how large a new block is, and in which free block may serve a request.
"""

import math
import random
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from repro.errors import InputError

# The bytes of each tensor in one batch, in the order in which they are pinned.
Batch = Sequence[int]


@dataclass(frozen=True)
class Policy:
    """With `rounds`, a new block is a power of two. With `takes_larger`, a request gets the
    smallest free block that fits, however large. A block over `max_cached_bytes` is neither rounded
    nor kept.
    """

    name: str
    rounds: bool
    takes_larger: bool
    max_cached_bytes: float = math.inf


def capped(megabytes: int) -> Policy:
    """torch 2.13 under `PYTORCH_ALLOC_CONF=pinned_max_cached_size_mb:MEGABYTES`."""
    name = f"torch 2.13, pinned_max_cached_size_mb:{megabytes}"
    return Policy(name, rounds=True, takes_larger=False, max_cached_bytes=megabytes * 2**20)


EXACT = Policy("torch up to 1.10", rounds=False, takes_larger=True)
ROUNDED = Policy("torch 1.11 to early 2.x", rounds=True, takes_larger=True)
SIZE_CLASSES = Policy("torch 2.13", rounds=True, takes_larger=False)
RELEASES = (EXACT, ROUNDED, SIZE_CLASSES)
# The floor under every policy.
IN_USE = Policy("the batches alone", rounds=False, takes_larger=False, max_cached_bytes=0)


class Pool:
    """`total_bytes` counts the blocks in use and the free ones."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.total_bytes = policy, 0
        self._free: list[int] = []

    def allocate(self, size: int) -> int:
        """The size of the block that serves the request. Give it back to `free`."""
        if size < 0:
            raise InputError(f"a tensor can't have {size} bytes")
        if not size:
            return 0
        if self.policy.rounds and size <= self.policy.max_cached_bytes:
            size = 1 << (size - 1).bit_length()
        at = bisect_left(self._free, size)
        if at < len(self._free) and (self.policy.takes_larger or self._free[at] == size):
            return self._free.pop(at)
        self.total_bytes += size
        return size

    def free(self, block: int) -> None:
        if block > self.policy.max_cached_bytes:
            self.total_bytes -= block
        elif block:
            insort(self._free, block)


def live_batches(workers: int, prefetch: int = 2) -> int:
    """Batches pinned at once when the loader is ahead: all that it prefetches, and the trainer's.

    A loader that is behind, or has no workers, holds two: the trainer keeps one batch until the
    next has arrived.
    """
    if workers < 0 or prefetch < 1:
        raise InputError(f"{workers=}, {prefetch=}: give 0 or more workers and a prefetch from 1")
    return max(2, workers * prefetch + 1)


def shuffled(batches: Sequence[Batch], epochs: int, seed: int = 0) -> list[list[Batch]]:
    """The batches in a new order for each epoch."""
    generator = random.Random(seed)
    return [generator.sample(batches, len(batches)) for _ in range(epochs)]


def pool_by_epoch(
    epochs: Sequence[Iterable[Batch]], policy: Policy, live: int | Sequence[int]
) -> list[int]:
    """The pool's peak bytes in each epoch.

    At most `live` batches are pinned at once: one number, or one for each epoch.
    """
    limits = [live] * len(epochs) if isinstance(live, int) else live
    if len(limits) != len(epochs) or min(limits, default=1) < 1:
        raise InputError(f"{live=}: give a count from 1, or one for each of {len(epochs)} epochs")
    pool, peaks = Pool(policy), []
    held: deque[list[int]] = deque()

    def release(keep: int) -> None:
        while len(held) > keep:
            for block in held.popleft():
                pool.free(block)

    for batches, limit in zip(epochs, limits, strict=True):
        # The loader runs dry between epochs, while the loop's variable still holds the last batch.
        release(keep=1)
        peak = pool.total_bytes
        for batch in batches:
            release(keep=limit - 1)
            held.append([pool.allocate(int(size)) for size in batch])
            peak = max(peak, pool.total_bytes)
        peaks.append(peak)
    return peaks


def pool_range(
    epochs: Sequence[Sequence[Batch]], policy: Policy, workers: int, prefetch: int = 2
) -> tuple[int, int]:
    """The least and the most that a DataLoader's pool can reach for batches in this order.

    Where it falls depends on how far ahead the workers get. The most allows for the moment in
    which the trainer holds both its old batch and its new one.
    """
    least, most = (
        max(pool_by_epoch(epochs, policy, live), default=0)
        for live in (2, live_batches(workers, prefetch) + 1)
    )
    return least, most
