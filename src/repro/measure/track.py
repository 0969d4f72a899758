"""One loader's record in the making, of a bounded size however long the run."""

import bisect
import contextlib
from typing import Any

from repro.measure.thinning import Thinned
from repro.records import Batch, Draws, Epoch, Fetch, Loader, Spot, Stage

_LIMIT = 1000
_SLOWEST, _NAMES, _DRAWS, _DRAW_EPOCHS = 32, 200, 200, 8
_SUMS = ("batches", "samples", "first_wait_s", "end_wait_s", "wait_s", "step_s", "step_cpu_s")


def count(stage: Stage, calls: int, wall_ns: float, cpu_ns: float) -> None:
    stage.calls += calls
    stage.wall_s += wall_ns / 1e9
    stage.cpu_s += cpu_ns / 1e9


def add_stages(totals: dict[str, Stage], stages: dict[str, list[int]]) -> None:
    for given, numbers in stages.items():
        name = given if given in totals or len(totals) < _NAMES else "other stages"
        count(totals.get(name) or totals.setdefault(name, Stage()), *numbers)


def _plus(total: Epoch, epoch: Epoch) -> Epoch:
    sums = {name: (getattr(total, name) or 0) + (getattr(epoch, name) or 0) for name in _SUMS}
    return Epoch(start_s=total.start_s if total.batches else epoch.start_s, **sums)


class Track:
    def __init__(self, pid: int, number: int) -> None:
        self.loader = Loader(pid=pid, number=number)
        self.epochs = Thinned[Epoch](_LIMIT)
        self.batches = Thinned[Batch](_LIMIT)
        self.fetches = Thinned[Fetch](_LIMIT)
        self.epoch, self._earlier = Epoch(start_s=0), Epoch(start_s=0)
        self.epoch_count = 0
        self.epoch_starts_s: list[float] = []
        # It is its own iterator, so nothing but another loader's turn may end an epoch.
        self.endless = False
        self._stepping: tuple[float, float] | None = None
        # When another loader was first asked during this one's step, and which ones were.
        self._yielded_s, self._others = 0.0, set[int]()
        self._steps = self._trained = 0
        self._spots: dict[tuple[Any, ...], Spot] = {}
        self._draws: dict[tuple[int, float], dict[str, Any]] = {}

    @property
    def is_stepping(self) -> bool:
        return self._stepping is not None

    @property
    def weight_s(self) -> float:
        return self._earlier.duration_s + self.epoch.duration_s + self.loader.fetched.wall_s

    def update(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            # Another library's loader may mean something else by these names.
            with contextlib.suppress(ValueError):
                if value != getattr(self.loader, name):
                    Loader.__pydantic_validator__.validate_assignment(self.loader, name, value)

    def begin_epoch(self, start_s: float, setup_s: float) -> None:
        # Lightning never asks past the last batch, so its last step ends here.
        self.end_step(start_s)
        self._earlier = _plus(self._earlier, self.epoch)
        self.epoch = Epoch(start_s=start_s, first_wait_s=setup_s)
        if len(self.epoch_starts_s) < _DRAW_EPOCHS:
            self.epoch_starts_s.append(start_s)

    def end_step(self, t_s: float, cpu_s: float | None = None) -> None:
        if self._stepping and (batch := self.batches.last):
            since_s, since_cpu_s = self._stepping
            batch.step_s = max(0, t_s - since_s)
            self.epoch.step_s += batch.step_s
            if cpu_s is not None:
                self.epoch.step_cpu_s = (self.epoch.step_cpu_s or 0) + cpu_s - since_cpu_s
        self._stepping = None
        self._others.clear()

    def other_asked(self, number: int, t_s: float) -> None:
        """Loaders read in turn share a step. One that is read again has taken over."""
        if not self._others:
            self._yielded_s = t_s
        if number in self._others:
            self.end_step(self._yielded_s)
        else:
            self._others.add(number)

    def add_batch(
        self, asked_s: float, got_s: float, samples: int, cpu_s: list[float], trained: bool | None
    ) -> None:
        if self._stepping:
            self._steps += 1
            self._trained += bool(trained)
        elif self.endless and self.epoch.batches:
            self.begin_epoch(asked_s, 0)
        if trained is not None and self._steps:
            self.loader.trains = 2 * self._trained >= self._steps
        self.end_step(asked_s, cpu_s[0])
        epoch, wait_s = self.epoch, got_s - asked_s
        if not epoch.batches:
            # Starting the workers is part of the wait for the first batch.
            epoch.first_wait_s = wait_s = epoch.first_wait_s + wait_s
            epoch.start_s = got_s - wait_s
            self.epochs.append(epoch)
            self.epoch_count += 1
        batch = Batch(
            epoch=self.epoch_count - 1, index=epoch.batches, start_s=got_s - wait_s, wait_s=wait_s
        )
        self.batches.append(batch)
        epoch.batches += 1
        epoch.samples += samples
        epoch.wait_s += wait_s
        self._stepping = got_s, cpu_s[1]
        if self.loader.waiting_since_s is not None:
            self.loader.waiting_since_s = self.loader.waiting_s = None

    def add_fetch(self, fetch: Fetch, spots: list[Any]) -> None:
        self.fetches.append(fetch)
        count(self.loader.fetched, 1, fetch.wall_s * 1e9, fetch.cpu_s * 1e9)
        slowest = self.loader.slowest
        if not fetch.first and (len(slowest) < _SLOWEST or fetch.wall_s > slowest[-1].wall_s):
            bisect.insort(slowest, fetch, key=lambda one: -one.wall_s)
            del slowest[_SLOWEST:]
        for (path, call, kind), (hits, wall_ns) in spots:
            key = tuple(path), call, kind
            if key not in self._spots and len(self._spots) >= _NAMES:
                key = (), "", kind
            if key not in self._spots:
                self._spots[key] = Spot(path=list(key[0]), call=key[1], kind=kind)
            self._spots[key].hits += hits
            self._spots[key].wall_s += wall_ns / 1e9

    def add_draws(self, pid: int, start_s: float, moved: dict[str, Any]) -> None:
        if len(self._draws) < _DRAWS or (pid, start_s) in self._draws:
            self._draws[pid, start_s] = moved

    def _listed_draws(self, starts_s: list[float]) -> list[Draws]:
        return [
            Draws(pid=pid, epoch=max(0, epoch), generator=name, states=states, moves=moves)
            for (pid, start_s), moved in self._draws.items()
            for epoch in [bisect.bisect(starts_s, start_s) - 1]
            for name, (states, moves) in moved.items()
        ]

    def record(self, now_s: float, parent: "Track | None") -> Loader:
        """A loader with workers but no epochs of its own follows those of its `parent`."""
        starts_s = self.epoch_starts_s or (parent.epoch_starts_s if parent else [])
        fields: dict[str, Any] = {
            "epochs": self.epochs.items(),
            "batches": self.batches.items(),
            "fetches": self.fetches.items(),
            "epoch_count": self.epoch_count,
            "total": _plus(self._earlier, self.epoch),
            "profile": sorted(self._spots.values(), key=lambda spot: -spot.wall_s),
            "draws": self._listed_draws(starts_s) if self._draws else None,
        }
        if self.loader.waiting_since_s is not None and self.loader.waiting_s is None:
            fields["waiting_s"] = now_s - self.loader.waiting_since_s
        return self.loader.model_copy(update=fields)
