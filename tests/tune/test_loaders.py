"""Real loaders, surveyed and rebuilt in clean processes."""

import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from repro.errors import InputError
from repro.measure.pipeline import note
from repro.measure.trials import Bench
from repro.records import Batch, Epoch, Loader, Trial
from repro.tune.settings import LoaderSetting, build
from repro.tune.source import find_function
from repro.tune.survey import Survey, pilot, whole_epoch_s

SCRIPT = """
import torch
from {sibling} import OFFSET

class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return OFFSET + index

def make():
    return torch.utils.data.DataLoader(Numbers(), batch_size=4)

if __name__ == "__main__":
    raise SystemExit("training would start here")
"""


@pytest.fixture(scope="module")
def bench():
    with Bench() as bench:
        yield bench


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.001)
            yield torch.zeros(3)


class WithEpochs(list):
    def set_epoch(self, epoch):
        pass


def numbers():
    return DataLoader(range(40), batch_size=2, num_workers=2, persistent_workers=True, timeout=60)


def survey_of(bench, make, seconds=1e3, batches=None):
    return Survey.of(bench.measure(pilot(make, seconds, batches)))


def note_batch(batch):
    note(last=batch)


@pytest.mark.parametrize("setting", [LoaderSetting(0, 2), LoaderSetting(1, 4, False), None])
def test_a_rebuilt_loader_gives_the_same_batches(setting):
    assert torch.cat(list(build(numbers, setting))).tolist() == list(range(40))


@pytest.mark.parametrize("batch_size", [2, None])
def test_a_cut_epoch_ends_early_every_time(batch_size):
    loader = build(lambda: DataLoader(range(40), batch_size), LoaderSetting(0, 2), cut_to=3)
    assert [len(loader), len(list(loader)), len(list(loader))] == [3, 3, 3]


@pytest.mark.parametrize(("persistent", "started"), [(True, 1), (False, 2)])
def test_a_setting_takes_effect(bench, persistent, started):
    survey = survey_of(bench, numbers)
    assert survey == Survey(LoaderSetting(2, 2, True), 20, samples=40, length=20)
    trial = bench.measure(survey.pipeline(numbers, LoaderSetting(1, 3, persistent), epochs=2))
    assert (trial.loader.workers, trial.loader.prefetch) == (1, 3)
    assert len({fetch.pid for fetch in trial.loader.fetches}) == started


def test_a_long_epoch_is_cut_but_gives_each_worker_several_batches(bench):
    survey = survey_of(bench, numbers, batches=5)
    assert survey.extrapolated and "extrapolated" in survey.epoch.label
    for workers, batches in ((0, 5), (2, 8)):
        trial = bench.measure(survey.pipeline(numbers, LoaderSetting(workers, 2), epochs=2))
        assert [epoch.batches for epoch in trial.loader.epochs] == [batches] * 2


def test_an_endless_loader_is_timed_on_its_first_batches(bench):
    def make():
        return DataLoader(Endless())

    survey = survey_of(bench, make, seconds=0)
    assert (survey.batches, survey.extrapolated, list(survey.fixed)) == (4, False, ["workers"])
    trial = bench.measure(survey.pipeline(make, survey.own, epochs=2))
    assert [epoch.batches for epoch in trial.loader.epochs] == [4, 4]


def test_an_epoch_hook_is_found_inside_a_wrapper(bench):
    survey = survey_of(bench, lambda: DataLoader(Subset(WithEpochs([1, 2]), [0])))
    assert list(survey.fixed) == ["persistent"]


def test_another_kind_of_loader_is_set_through_its_argument_or_not_at_all(bench):
    def make(num_workers=3):
        return [num_workers]

    assert survey_of(bench, lambda: [1, 2]).own is None
    survey = survey_of(bench, make)
    assert survey.own == LoaderSetting(3)
    trial = bench.measure(survey.pipeline(make, LoaderSetting(7), step=note_batch))
    assert trial.notes["last"] == 7


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: None, "returned a NoneType"), (lambda x: [], "no arguments"), (list, "no batch")],
)
def test_a_function_that_gives_no_loader_is_refused(bench, make, message):
    assert survey_of(bench, make) is None
    assert message in bench.traceback


@pytest.mark.parametrize(
    ("package", "start_method"),
    [(False, "spawn"), (True, "fork"), pytest.param(True, "forkserver", marks=pytest.mark.slow)],
)
def test_a_file_s_classes_reach_the_workers(bench, tmp_path, package, start_method):
    folder = tmp_path / "project"
    folder.mkdir()
    if package:
        (folder / "__init__.py").touch()
    (folder / "constants.py").write_text("OFFSET = 10")
    (folder / "my-train.py").write_text(SCRIPT.format(sibling="." * package + "constants"))
    make = find_function(f"{folder}/my-train.py:make")
    options = {"step": note_batch, "start_method": start_method}
    trial = bench.measure(survey_of(bench, make).pipeline(make, LoaderSetting(1, 2), **options))
    assert trial.outcome == "finished", bench.traceback
    assert (trial.notes["last"], trial.loader.start_method) == ([10, 11, 12, 13], start_method)


@pytest.mark.parametrize(("name", "message"), [("random.py", "Rename"), ("a.b.py", "dots")])
def test_a_file_that_can_not_be_imported_by_its_name_is_refused(bench, tmp_path, name, message):
    (tmp_path / name).write_text("def make(): return [1]")
    assert survey_of(bench, find_function(f"{tmp_path / name}:make")) is None
    assert message in bench.traceback


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("good.py", "file.py:function"),
        ("good:make", "file.py:function"),
        ("missing.py:make", "can't read"),
        ("broken.py:make", "not valid Python"),
        ("good.py:other", "defines no 'other'"),
    ],
)
def test_a_bad_name_is_refused_without_running_the_file(tmp_path, where, message):
    (tmp_path / "good.py").write_text("def make(): pass\nraise SystemExit")
    (tmp_path / "broken.py").write_text("def make(")
    with pytest.raises(InputError, match=message):
        find_function(str(tmp_path / where))


@pytest.mark.parametrize("workers", [1, 3, 8])
def test_extrapolation_counts_the_start_once_and_is_not_fooled_by_bursts(workers):
    def trial(count):
        """The workers take 5 s to start, and then all deliver at once every second."""
        waits_s = [5 * (index == 0) + (index % workers == 0) for index in range(count)]
        batches = [
            Batch(epoch=0, index=index, start_s=sum(waits_s[:index]), wait_s=wait_s)
            for index, wait_s in enumerate(waits_s)
        ]
        epochs = [Epoch(start_s=0, batches=count, wait_s=sum(waits_s))]
        loader = Loader(pid=1, number=0, workers=workers, epochs=epochs, batches=batches)
        return Trial(loaders=[loader])

    assert whole_epoch_s(240, trial(4 * workers)) == pytest.approx(5 + 240 / workers)
