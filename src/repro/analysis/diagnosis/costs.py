"""What one loader's typical epoch is made of, and what it would take with something changed."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repro.analysis.epoch_model import predict_epoch_s
from repro.records import Environment, Epoch, Fetch, Loader, Sample, Stage, Trial

# As the probe names them. It can import nothing of ours, and no analysis imports it.
SEND, RECEIVE, COLLATE = "send to trainer", "receive from worker", "collate"
# No machine copies more slowly than this, so time beyond it is spent on something else.
SLOWEST_COPY_BYTES_PER_S = 50e6
# Typical of a copy into new shared memory, and of receiving a few tensors.
_FRESH_COPY_BYTES_PER_S, _RECEIVE_S = 1e9, 0.001
# What each tensor from a worker costs the trainer, which fetches its descriptor over a socket.
# Measured on MONAI batches on one machine, and used only where there is no worker to measure.
_HAND_OVER_S = 4e-4
_SIMULATED_BATCHES = 256


def mean(values: Iterable[float]) -> float:
    known = list(values)
    return statistics.fmean(known) if known else 0.0


def steady_epochs(loader: Loader) -> list[Epoch]:
    """Without the first, which warms up, and mere stubs. Costs are per batch, so part will do."""
    usual = statistics.median_high(epoch.batches for epoch in loader.epochs)
    whole = [epoch for epoch in loader.epochs if epoch.batches * 2 > usual]
    return whole[1:] or whole


@dataclass
class Costs:
    """`loader` feeds the training loop. Times are per batch, unless they name the epoch."""

    trial: Trial
    environment: Environment
    loader: Loader

    @cached_property
    def epoch(self) -> Epoch:
        """The middle one, so that one disturbed epoch decides nothing."""
        epochs = sorted(steady_epochs(self.loader), key=lambda one: one.duration_s / one.batches)
        return epochs[(len(epochs) - 1) // 2]

    @cached_property
    def maker(self) -> Loader:
        """The loader whose workers do the work: this one, or the one that feeds it."""
        own = self.loader
        inner = [
            one
            for one in self.trial.loaders
            if one.inner and (one.pid, one.parent) == (own.pid, own.number) and one.fetched.calls
        ]
        return max(inner, key=lambda one: one.fetched.wall_s, default=own)

    @property
    def workers(self) -> int:
        return self.maker.workers or 0

    @cached_property
    def cores(self) -> float:
        """This trainer's share of the cores."""
        trainers = {one.pid for one in self.trial.loaders if one.rank is not None}
        own = [one.cores for one in self.trial.processes if one.pid == self.loader.pid]
        return min(filter(None, [self.environment.cores / max(1, len(trainers)), *own]))

    @cached_property
    def fetches(self) -> list[Fetch]:
        """Those that stand for the steady state."""
        since_s = steady_epochs(self.loader)[0].start_s
        steady = [fetch for fetch in self.maker.fetches if fetch.start_s >= since_s]
        warm = [fetch for fetch in steady if not fetch.first]
        return warm if len(warm) * 2 >= len(steady) > 0 else steady or self.maker.fetches

    @cached_property
    def fetches_per_batch(self) -> float:
        if self.maker is self.loader:
            return 1
        total = self.loader.total
        batches = total.batches if total else sum(epoch.batches for epoch in self.loader.epochs)
        return self.maker.fetched.calls / batches

    @cached_property
    def fetch_wall_s(self) -> float:
        return mean(fetch.wall_s for fetch in self.fetches) * self.fetches_per_batch

    @cached_property
    def fetch_cpu_s(self) -> float:
        return mean(fetch.cpu_s for fetch in self.fetches) * self.fetches_per_batch

    def share_of_fetch(self, read: Callable[[Fetch], float | None]) -> float | None:
        """A time that only some fetches carry, as a share of their wall time."""
        known = [(part, one.wall_s) for one in self.fetches if (part := read(one)) is not None]
        wall_s = sum(wall_s for _, wall_s in known)
        return sum(part for part, _ in known) / wall_s if wall_s else None

    @cached_property
    def fetch_s(self) -> float:
        """Making a batch, without the time spent queueing for a core."""
        queued = self.share_of_fetch(lambda fetch: fetch.queued_s)
        if queued is None:
            crowded = self.fetch_wall_s * min(1, self.cores / max(1, self.workers))
            return max(crowded, min(self.fetch_cpu_s, self.fetch_wall_s))
        return self.fetch_wall_s * max(0.01, 1 - queued)

    def stage_s(self, name: str) -> float:
        stage, calls = self.maker.stages.get(name, Stage()), self.maker.fetched.calls
        return stage.wall_s / calls * self.fetches_per_batch if calls else 0

    @cached_property
    def receive_s(self) -> float:
        """What the trainer's own process spends on a batch that workers made."""
        outer = self.loader
        if self.maker is outer or not outer.fetched.calls or outer.refills:
            return self.stage_s(RECEIVE)
        return min(outer.fetched.cpu_s, outer.fetched.wall_s) / outer.fetched.calls

    @property
    def step_s(self) -> float:
        return self.epoch.step_s / self.epoch.batches

    @cached_property
    def step_cores(self) -> float:
        epoch = self.epoch
        return min(self.cores, (epoch.step_cpu_s or 0) / epoch.step_s) if epoch.step_s else 0

    @cached_property
    def restarts(self) -> bool:
        """Whether the workers start anew in each epoch."""
        rebuilt = self.maker.persistent is False or self.maker.instances > 1
        return bool(self.workers) and rebuilt and not self.loader.refills

    @cached_property
    def _firsts(self) -> list[Fetch]:
        """The workers' first fetches that were done when the epoch's first batch came."""
        start_s, arrived_s = self.epoch.start_s, self.epoch.start_s + self.epoch.first_wait_s
        firsts = (fetch for fetch in self.maker.fetches if fetch.first)
        return [one for one in firsts if start_s <= one.start_s <= arrived_s - one.wall_s]

    @cached_property
    def edges_s(self) -> float:
        """The wait at the epoch's start and end, beyond that for making one batch."""
        if not self.workers or self.loader.refills:
            return 0
        # What a first fetch takes beyond the others is a lazy start, if no later one takes it.
        first_s = max((fetch.wall_s for fetch in self._firsts), default=0)
        later_s = [fetch.wall_s for fetch in self.fetches if not fetch.first]
        ordinary = first_s and (not later_s or max(later_s) * 2 > first_s)
        making_s = first_s if ordinary else self.fetch_wall_s
        sending_s = self.stage_s(SEND) + self.stage_s(RECEIVE)
        return max(0, self.epoch.first_wait_s - making_s - sending_s) + self.epoch.end_wait_s

    @cached_property
    def startup_s(self) -> float:
        """Of `edges_s`, what went to starting and ending workers."""
        if not (self.restarts or self.epoch is self.loader.epochs[0]):
            return 0
        if self.maker is not self.loader and self._firsts:
            # From its workers' first fetch on, a buffer between the two is filling.
            return min(self.edges_s, self._firsts[0].start_s - self.epoch.start_s)
        return self.edges_s

    @property
    def once_s(self) -> float:
        """The part of the epoch's wait that no second epoch has been seen to repeat."""
        return self.startup_s if self.epoch is self.loader.epochs[0] else 0

    @property
    def wait_s(self) -> float:
        return self.epoch.wait_s - self.once_s

    @property
    def epoch_s(self) -> float:
        return self.epoch.duration_s - self.once_s

    def rate(self, read: Callable[[Sample], float | None]) -> float | None:
        """How fast a running total rose once the epoch's first batch had come."""
        known = [(s.t_s, total) for s in self.trial.samples if (total := read(s)) is not None]
        epoch = self.epoch
        begin_s = epoch.start_s + min(epoch.first_wait_s, self.startup_s)
        end_s = min(epoch.start_s + epoch.duration_s, known[-1][0] if known else 0)
        if end_s <= begin_s:
            return None
        times_s, totals = zip(*known, strict=True)
        return float(np.ptp(np.interp((begin_s, end_s), times_s, totals))) / (end_s - begin_s)

    @cached_property
    def own_cores(self) -> float:
        """Cores that the trainers and their workers kept busy."""
        trainers = {one.pid for one in self.trial.loaders}
        others = {one.pid for one in self.trial.processes if one.role == "other"} - trainers
        tree = self.rate(lambda sample: sample.cpu_s) or 0
        helpers = self.rate(lambda s: sum(s.each[pid].cpu_s for pid in others & s.each.keys()))
        return max(0, tree - (helpers or 0))

    @cached_property
    def foreign_cores(self) -> float:
        """Cores that everything else kept busy, of those that a container's quota leaves us."""
        busy, idle = self.rate(lambda s: s.busy_s), self.rate(lambda s: s.idle_s)
        if busy is None or idle is None:
            return 0
        return max(0, min(busy, self.environment.cores - idle) - self.own_cores)

    @property
    def idle_cores(self) -> float:
        return max(0, self.environment.cores - self.own_cores - self.foreign_cores)

    def predict_s(
        self,
        *,
        workers: int | None = None,
        without: float = 0,
        startup_s: float | None = None,
        moves: bool = True,
    ) -> float:
        """The epoch on an otherwise idle machine, `without` that share of each batch's making."""
        workers = self.workers if workers is None else workers
        fetch_s = self.fetch_s * (1 - without)
        receive_s = self.receive_s if workers and moves else 0
        cores_each = self.fetch_cpu_s / self.fetch_s if self.fetch_s else 1
        if workers and not self.workers:
            # PyTorch gives a worker one thread, and batches then have to be handed over.
            fetch_s, cores_each = fetch_s * max(1, cores_each), min(1, cores_each)
            fetch_s += (self.loader.batch_bytes or 0) / _FRESH_COPY_BYTES_PER_S
            receive_s = max(_RECEIVE_S, _HAND_OVER_S * (self.loader.batch_tensors or 0))

        def play(batches: int) -> float:
            return predict_epoch_s(
                batches=batches,
                fetch_s=fetch_s,
                step_s=self.step_s + receive_s,
                workers=workers,
                cores=self.cores,
                step_uses_cpu=self.step_cores,
                fetch_uses_cpu=cores_each,
                prefetch=self.maker.prefetch or 2,
            )

        batches, half = self.epoch.batches, max(_SIMULATED_BATCHES, 8 * workers) // 2
        total_s = play(min(batches, 2 * half))
        if batches > 2 * half:
            total_s += (total_s - play(half)) / half * (batches - 2 * half)
        total_s += self.edges_s - self.startup_s
        return total_s + (self.startup_s - self.once_s if startup_s is None else startup_s)

    def saved_s(self, share: float) -> float:
        """What the epoch loses to that share of the making: at most the share's own time."""
        own_s = share * self.fetch_s * self.epoch.batches
        return max(0, min(self.epoch_s - self.predict_s(without=share), own_s))
