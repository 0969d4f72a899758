"""The search, on a simulated machine with a fake clock."""

from dataclasses import dataclass, field, replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from repro.analysis.epoch_model import predict_epoch_s
from repro.records import Environment, Epoch, Failure, Finding, Loader, Memory, Trial
from repro.tune.search import Search
from repro.tune.settings import LoaderSetting
from repro.tune.survey import Survey

GIB, BATCHES = 2**30, 96
NO_WORKERS = LoaderSetting(0, 2)
PLAIN = Survey(NO_WORKERS, BATCHES, samples=BATCHES, length=BATCHES)


@dataclass
class Machine:
    """The trainer and each worker take 1 GiB."""

    cores: int = 16
    fetch_s: float = 0.1
    step_s: float = 0.02
    startup_s: float = 0.0
    now_s: float = 0.0
    calls: list = field(default_factory=list)

    def epoch_s(self, setting):
        return predict_epoch_s(
            batches=BATCHES,
            fetch_s=self.fetch_s,
            step_s=self.step_s,
            workers=setting.workers,
            cores=self.cores,
            prefetch=setting.prefetch or 2,
            startup_s=0 if setting.persistent else self.startup_s,
        )

    def alter(self, setting, trial):
        """For a test to override."""

    def __call__(self, setting, cap_s):
        self.calls.append(setting)
        epoch_s, step_s = self.epoch_s(setting), BATCHES * self.step_s
        self.now_s += min(3 * epoch_s, cap_s)
        epoch = Epoch(
            start_s=0, batches=BATCHES, samples=BATCHES, wait_s=epoch_s - step_s, step_s=step_s
        )
        none = {"shared_bytes": 0, "file_bytes": 0, "in_flight_bytes": 0}
        trial = Trial(
            outcome="time cap" if 3 * epoch_s > cap_s else "finished",
            loaders=[Loader(pid=1, number=0, epochs=[epoch] * 3)],
            memory=[Memory(t_s=0, private_bytes=(1 + setting.workers) * GIB, **none)],
        )
        self.alter(setting, trial)
        return trial


def search(machine, survey=PLAIN, budget_s=1e5, memory_gib=999, most_workers=64):
    here = Environment(system="", python="", cpu="", cores=machine.cores, memory_bytes=2**40)
    limits = budget_s, memory_gib * GIB, most_workers
    found = Search(survey, survey.own, here, *limits, clock=lambda: machine.now_s)
    found.screen(machine)
    found.confirm(machine)
    return found


def test_it_finds_the_workers_that_just_keep_up_with_the_step():
    found = search(Machine())
    assert found.recommended.workers in (5, 6)
    assert not found.recommended.persistent
    assert not found.out_of_time


@given(st.integers(1, 32), st.floats(0.001, 0.3), st.floats(0, 0.1), st.sampled_from([0, 1, 6, 24]))
@example(17, 0.25, 0, 0)
def test_it_comes_near_the_best_of_all_counts_without_many_spare_workers(cores, fetch, step, own):
    machine = Machine(cores, fetch, step)
    found = search(machine, replace(PLAIN, own=LoaderSetting(own, 2)), most_workers=32)
    every = {count: machine.epoch_s(LoaderSetting(count, 2)) for count in range(33)}
    assert machine.epoch_s(found.recommended) <= 1.05**2 * min(every.values())
    near = [n for n, s in every.items() if s <= 1.05 * min(every.values())]
    chosen = found.recommended.workers
    # An epoch's last round makes the curve wobble, and bisecting can't see past a bump in it.
    bumps = [n for n in range(near[0], chosen) if n not in near]
    assert chosen <= (bumps[-1] + 1 if bumps else near[0]) * 4 / 3
    assert len(found.screened) <= 14


def test_a_loader_that_keeps_up_is_cut_back_and_never_given_more():
    machine = Machine(fetch_s=0.01, step_s=0.1)
    found = search(machine, replace(PLAIN, own=LoaderSetting(8, 2)))
    assert found.recommended == LoaderSetting(1, 1)
    assert max(setting.workers for setting in machine.calls) == 8


def test_persistence_is_kept_only_where_it_pays_and_is_safe():
    assert search(Machine(startup_s=2)).recommended.persistent
    hooked = Machine(startup_s=2)
    search(hooked, replace(PLAIN, hooked=True))
    assert not any(setting.persistent for setting in hooked.calls)


def test_more_prefetch_is_taken_where_it_pays():
    class Uneven(Machine):
        def epoch_s(self, setting):
            return super().epoch_s(setting) + 2 * (setting.prefetch < 4)

    assert search(Uneven(cores=2)).recommended.prefetch == 4


@pytest.mark.parametrize("own", [0, 12])
def test_the_memory_budget_holds_even_against_the_user_s_own_setting(own):
    found = search(Machine(), replace(PLAIN, own=LoaderSetting(own, 2)), memory_gib=4)
    assert found.recommended.workers == 3
    assert all("memory budget" in reason for reason in found.rejected.values())


def test_nothing_is_recommended_if_nothing_fits():
    assert search(Machine(), memory_gib=0.5).recommended is None


def test_max_workers_holds():
    machine = Machine()
    assert search(machine, most_workers=3).recommended.workers == 3
    assert max(setting.workers for setting in machine.calls) == 3


@given(st.floats(1, 400))
def test_the_time_budget_holds(budget_s):
    machine = Machine()
    found = search(machine, budget_s=budget_s)
    assert machine.now_s <= budget_s
    assert found.out_of_time or all(len(v.trials) == 3 for v in found.results.values())


def test_the_gain_comes_from_fresh_interleaved_trials_and_not_from_a_lucky_one():
    class Lucky(Machine):
        def epoch_s(self, setting):
            first_time = setting.workers == 4 and self.calls.count(setting) == 1
            return 1.93 if first_time else super().epoch_s(setting)

    machine = Lucky(cores=8)
    found = search(machine)
    assert found.near_best(found.screened)[0].workers == 4
    assert found.recommended.workers > 4
    assert found.results is found.confirmed
    for setting, variant in found.results.items():
        assert PLAIN.epoch.of(variant).values == pytest.approx([Machine(8).epoch_s(setting)] * 3)
    rounds = machine.calls[len(found.screened) :]
    count = len(found.results)
    assert rounds[:count] == rounds[count : 2 * count][::-1]


def test_workers_that_fail_are_passed_over():
    class Unpicklable(Machine):
        def alter(self, setting, trial):
            if setting.workers:
                trial.outcome, trial.failure = "failed", Failure(kind="PicklingError")

    found = search(Unpicklable())
    assert found.recommended == NO_WORKERS
    assert set(found.rejected.values()) == {"failed: PicklingError"}


def test_workers_that_each_repeat_an_iterable_data_set_are_passed_over():
    class Unsharded(Machine):
        def alter(self, setting, trial):
            trial.loader.epochs[0].samples = BATCHES * max(1, setting.workers)

    found = search(Unsharded(), replace(PLAIN, indexed=False))
    assert found.recommended.workers == 1
    assert all("changes the data" in reason for reason in found.rejected.values())


def test_workers_are_left_alone_where_repetition_could_not_be_seen():
    machine = Machine()
    search(machine, replace(PLAIN, own=LoaderSetting(2, 2), indexed=False, whole=False))
    assert {setting.workers for setting in machine.calls} == {2}
    assert len(set(machine.calls)) > 1


def test_workers_that_repeat_their_random_draws_are_passed_over(monkeypatch):
    class Counted(Machine):
        def alter(self, setting, trial):
            trial.loader.workers = setting.workers

    repeats = Finding(cause="duplicate-augmentation", evidence="", advice="")
    monkeypatch.setattr(
        "repro.tune.search.diagnose", lambda trial, _: [repeats] * (trial.loader.workers > 0)
    )
    assert search(Counted()).recommended == NO_WORKERS
