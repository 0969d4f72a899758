"""Search a loader's settings within a time and a memory budget.

Settings are first screened with one trial each. The fastest of many noisy trials is partly luck,
so the few that matter are then measured afresh, and only those trials give the reported gain.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from repro.analysis import metrics, units
from repro.analysis.diagnosis import diagnose
from repro.analysis.tables import outcome
from repro.records import Environment, Trial, Variant
from repro.tune.settings import LoaderSetting
from repro.tune.survey import Survey

# Runs one trial of a setting, and stops it after so many seconds.
Measure = Callable[[LoaderSetting, float], Trial]
Results = dict[LoaderSetting, Variant]


@dataclass
class Search:
    """Call `screen`, then `confirm`, then read `recommended`.

    `deadline_s` is a time on `clock`. A setting is near the best if its epoch is at most `near`
    longer, as a share. `rejected` says why a setting can't be recommended.
    """

    survey: Survey
    own: LoaderSetting
    environment: Environment
    deadline_s: float
    memory_bytes: int
    most_workers: int
    near: float = 0.05
    repeats: int = 3
    clock: Callable[[], float] = time.monotonic

    screened: Results = field(default_factory=dict, init=False)
    confirmed: Results = field(default_factory=dict, init=False)
    rejected: dict[LoaderSetting, str] = field(default_factory=dict, init=False)
    out_of_time: bool = field(default=False, init=False)
    _cost_s: dict[LoaderSetting, float] = field(default_factory=dict, init=False)

    def _left_s(self) -> float:
        return self.deadline_s - self.clock()

    def _repeats_draws(self, trial: Trial) -> bool:
        return any(f.cause == "duplicate-augmentation" for f in diagnose(trial, self.environment))

    @cached_property
    def _own_repeats_draws(self) -> bool:
        return self._repeats_draws(self.screened[self.own].trials[0])

    def _objection(self, setting: LoaderSetting, trial: Trial) -> str:
        if trial.outcome != "finished":
            return outcome(trial)
        if metrics.PEAK_UNRECLAIMABLE(trial) > self.memory_bytes:
            return f"over the memory budget of {units.size(self.memory_bytes)}"
        if setting == self.own:
            return ""
        samples = sum(epoch.samples for epoch in metrics.epochs_of(trial)[:1])
        if self.survey.whole and not self.survey.indexed and samples != self.survey.samples:
            return f"changes the data: {samples} samples an epoch, not {self.survey.samples}"
        if self._repeats_draws(trial) and not self._own_repeats_draws:
            return "changes the data: its workers repeat their random draws"
        return ""

    def _run(self, measure: Measure, setting: LoaderSetting, cap_s: float, into: Results) -> None:
        start_s = self.clock()
        trial = measure(setting, cap_s)
        self._cost_s[setting] = self.clock() - start_s
        if trial.outcome == "time cap":
            self.out_of_time = True
            if into is self.confirmed:  # That is the budget's fault, and not the setting's.
                return
        into.setdefault(setting, Variant(name=str(setting))).trials.append(trial)
        if objection := self._objection(setting, trial):
            self.rejected[setting] = objection

    def _times_s(self, results: Mapping[LoaderSetting, Variant]) -> dict[LoaderSetting, float]:
        times_s = {s: self.survey.epoch.of(variant).median for s, variant in results.items()}
        return {s: t for s, t in times_s.items() if s not in self.rejected and not math.isnan(t)}

    def best(self, results: Results) -> LoaderSetting | None:
        times_s = self._times_s(results)
        return min(times_s, key=times_s.__getitem__, default=None)

    def near_best(self, results: Results) -> list[LoaderSetting]:
        """From small to large."""
        times_s = self._times_s(results)
        bound_s = min(times_s.values(), default=0) * (1 + self.near)
        return sorted(setting for setting, time_s in times_s.items() if time_s <= bound_s)

    def _waits(self, setting: LoaderSetting) -> bool:
        """Whether a faster loader could gain more than `near`."""
        return not metrics.WAITING.of(self.screened[setting]).median < self.near / (1 + self.near)

    def screen(self, measure: Measure) -> None:
        half_s = self._left_s() / 2
        self._run(measure, self.own, max(self._left_s(), 1), self.screened)

        def tried(setting: LoaderSetting) -> bool:
            if setting not in self.screened:
                likely_s = self._cost_s[self.best(self.screened) or self.own]
                reserve_s = self.repeats * (self._cost_s[self.own] + 2 * likely_s)
                spare_s = self._left_s() - min(reserve_s, half_s)
                if spare_s < likely_s:
                    self.out_of_time = True
                    return False
                self._run(measure, setting, spare_s, self.screened)
            return True

        fixed = self.survey.fixed
        # Workers are counted with their start paid once, and persistence is taken away last.
        more = {} if "persistent" in fixed else {"persistent": True}
        if "workers" in fixed:
            tried(self.own.but(**more))
        else:
            self._screen_workers(lambda count: self.own.but(workers=count, **more), tried)
        best = self.best(self.screened)
        if best and best.prefetch and self._waits(best):
            tried(best.but(prefetch=2 * best.prefetch))
        for name, least in (("persistent", False), ("prefetch", 1)):
            if name not in fixed and (near := self.near_best(self.screened)):
                tried(near[0].but(**{name: least}))

    def _screen_workers(
        self, setting: Callable[[int], LoaderSetting], tried: Callable[[LoaderSetting], bool]
    ) -> None:
        """Double the workers while that pays, then bisect for the fewest that are near the best."""
        most = min(self.most_workers, self.survey.length or self.most_workers)
        count = self.own.workers
        if self._waits(self.own) and self.own not in self.rejected:
            count = max(count, min(math.ceil(self.environment.cores), 4))
        count = min(count, most)
        while tried(setting(count)) and setting(count) not in self.rejected:
            fewer = [one for one in self.near_best(self.screened) if one.workers < count]
            if fewer or not 0 < count < most or not self._waits(setting(count)):
                break
            count = min(2 * count, most)

        def bisect(low: int, high: int, is_high: Callable[[LoaderSetting], bool]) -> None:
            while high - low > max(1, high // 4) and tried(setting(middle := (low + high) // 2)):
                low, high = (low, middle) if is_high(setting(middle)) else (middle, high)

        if setting(count) in self.rejected:  # Doubling may have jumped over the most that fit.
            fitting = [one.workers for one in self._times_s(self.screened) if one.workers < count]
            bisect(max(fitting, default=-1), count, self.rejected.__contains__)
        if near := self.near_best(self.screened):
            bisect(-1, near[0].workers, lambda one: one in self.near_best(self.screened))

    def _rival(self, chosen: LoaderSetting) -> LoaderSetting | None:
        """A larger setting, so that one lucky trial can't win unopposed."""
        more = min(2 * chosen.workers, self.most_workers, self.survey.length or self.most_workers)
        # A lucky trial also ends the doubling, and then no more workers have been tried.
        topmost = all(one.workers <= chosen.workers for one in self.screened)
        if topmost and more > chosen.workers and "workers" not in self.survey.fixed:
            rival = chosen.but(workers=more)
            self._cost_s[rival] = self._cost_s[chosen]
            return rival
        times_s = self._times_s(self.screened)
        return min((one for one in times_s if one > chosen), key=times_s.__getitem__, default=None)

    def confirm(self, measure: Measure) -> None:
        """Measure the user's own setting, the smallest near the best, and a rival, in turns."""
        smallest = next(iter(self.near_best(self.screened)), None)
        finalists = [self.own, smallest, smallest and self._rival(smallest)]
        for repeat in range(self.repeats):
            due = [one for one in dict.fromkeys(finalists) if one and one not in self.rejected]
            if sum(self._cost_s[setting] for setting in due) > self._left_s():
                self.out_of_time = True
                return
            for setting in due[:: -1 if repeat % 2 else 1]:
                if self._left_s() > 0:
                    self._run(measure, setting, self._left_s(), self.confirmed)

    @property
    def results(self) -> Results:
        """The fresh trials, or the screening's if time ran out before there were any to compare."""
        finalists = {self.own, *self.near_best(self.screened)[:1]} - self.rejected.keys()
        usable = self._times_s(self.confirmed) and finalists <= self.confirmed.keys()
        return self.confirmed if usable else self.screened

    @property
    def recommended(self) -> LoaderSetting | None:
        """None if no setting kept within the budgets."""
        return next(iter(self.near_best(self.results)), None)
