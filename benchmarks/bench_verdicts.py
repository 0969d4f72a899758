"""Telling slower from noise.

Ten comparisons, each of three interleaved repeats, as a notebook makes them. The pipeline does
NumPy arithmetic in two workers beside a 5 ms sleep. The slower variant does 20% more of it.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch.utils.data import DataLoader

from benchmarks.harness import Row
from repro.analysis.change import change
from repro.measure.pipeline import Pipeline
from repro.measure.steps import Sleep
from repro.measure.trials import Bench

RUNS = 10


class Arithmetic:
    def __init__(self, rounds: int) -> None:
        self.rounds = rounds

    def __len__(self) -> int:
        return 40

    def __getitem__(self, index: int) -> np.ndarray:
        values = np.linspace(0, 1, 32**3)
        for _ in range(self.rounds):
            np.cos(values, out=values)
        return values


def run() -> Iterator[Row]:
    pipelines = {
        name: Pipeline(partial(DataLoader, Arithmetic(rounds), num_workers=2), Sleep(0.005))
        for name, rounds in (("base", 250), ("twin", 250), ("slower", 300))
    }
    caught = false_alarms = 0
    with Bench() as bench:
        for _ in range(RUNS):
            base, twin, slower = bench.compare(pipelines).variants
            caught += change(base, slower).verdict == "slower"
            false_alarms += change(base, twin).verdict != "inconclusive"
    yield Row(
        "A planted 20% slow-down",
        "",
        "",
        f"called slower in {caught} of {RUNS}",
        "9 or more",
        caught >= 9,
    )
    result = f"called different in {false_alarms} of {RUNS}"
    yield Row("Two identical variants", "", "", result, "at most 1", false_alarms <= 1)
