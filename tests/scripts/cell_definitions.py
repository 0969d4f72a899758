"""Like a notebook, this defines its classes in a `__main__` that no worker can import."""

from typing import NamedTuple

from torch.utils.data import DataLoader

from repro.measure.pipeline import Pipeline, note
from repro.measure.trials import Bench
from repro.probe import stage


class Pair(NamedTuple):
    values: list
    size: int


class Doubles:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 2

    def __getitem__(self, index):
        with stage("double"):
            return self.transform(index)


def collate(items):
    return Pair(items, len(items))


def build():
    return DataLoader(Doubles(lambda x: 2 * x), batch_size=2, num_workers=1, collate_fn=collate)


def step(batch):
    note(kind=isinstance(batch, Pair) and "Pair", values=batch.values)


with Bench() as bench:
    for method in ("spawn", "forkserver"):
        trial = bench.measure(Pipeline(build, step, start_method=method))
        assert trial.outcome == "finished", bench.traceback
        calls = trial.loader.stages["double"].calls
        print(trial.loader.start_method, trial.notes["kind"], trial.notes["values"], calls)
