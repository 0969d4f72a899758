"""The verdicts on a slow-down, on constructed records."""

import math
from itertools import accumulate

import pytest

from repro.analysis import drift
from repro.records import Epoch, Loader, Sample, Trial, Variant

FLAT, RISING = [1, 1, 1, 1, 1, 1], [1, 2, 3, 4, 5, 6]


def trial(times_s, **kernel):
    ends_s = list(accumulate(times_s, initial=0))
    epochs = [Epoch(start_s=t, wait_s=s, batches=1) for t, s in zip(ends_s, times_s, strict=False)]
    blank = {"processes": 1, "threads": 1, "cpu_user_s": 0, "rss_sum_bytes": 1}
    samples = [
        Sample(t_s=t, cpu_system_s=t / 2, kernel={k: n * t for k, n in kernel.items()}, **blank)
        for t in ends_s
    ]
    return Trial(loaders=[Loader(pid=1, number=0, epochs=epochs)], samples=samples)


def variant(times_s, repeats=3, **kernel):
    return Variant(name="", trials=[trial(times_s, **kernel)] * repeats)


@pytest.mark.parametrize(
    ("times_s", "ratio"),
    [(FLAT, 1), ([9, 1, 1, 1, 1, 1], 1), ([1, 4, 4, 4, 4, 4], 4), ([1, 1, 9, 1, 1, 1], 1)],
)
def test_warming_up_and_one_slow_epoch_are_no_slow_down_but_an_early_step_is(times_s, ratio):
    assert drift.SLOWDOWN(trial(times_s)) == ratio


def test_two_epochs_or_one_process_settle_nothing():
    assert math.isnan(drift.SLOWDOWN(trial([1, 5])))
    assert drift.slows(variant(RISING, repeats=1)) == "inconclusive"
    assert drift.stays_flat(variant(FLAT, repeats=1)) == "inconclusive"


@pytest.mark.parametrize(
    ("pinned", "unpinned", "verdict"),
    [
        (RISING, FLAT, "reproduced"),
        (FLAT, FLAT, "not reproduced"),
        (RISING, RISING, "inconclusive"),
    ],
)
def test_a_slow_down_is_blamed_only_if_the_control_differs(pinned, unpinned, verdict):
    assert drift.slows_because_of(variant(pinned), variant(unpinned)) == verdict


@pytest.mark.parametrize(
    ("kernel", "without_advice", "named"),
    [
        ({"compact_stall": 9, "allocstall": 9}, FLAT, "compaction"),
        ({"compact_stall": 9, "allocstall": 9}, RISING, "a shortage"),
        ({"workingset_refault": 9}, RISING, "a shortage"),
        ({"compact_stall": 9}, RISING, "not settled"),
        ({"allocstall": 9}, FLAT, "not settled"),
        ({}, FLAT, "not settled"),
    ],
)
def test_a_mechanism_needs_both_its_counter_and_its_control(kernel, without_advice, named):
    found = drift.mechanism(variant(RISING, **kernel), variant(FLAT), variant(without_advice))
    assert found.startswith(named)


def test_totals_are_split_over_the_epochs():
    one = trial([1, 2, 4], compact_stall=3)
    assert drift.rise(lambda sample: sample.cpu_system_s)(one) == [0.5, 1, 2]
    assert drift.kernel_rise("compact_stall")(one) == [3, 6, 12]
    assert drift.rise(lambda sample: sample.gpu_percent)(one) == []


def test_a_stopped_run_is_described_as_stopped():
    stopped = Variant(name="", trials=[trial(RISING).model_copy(update={"outcome": "memory cap"})])
    assert "memory cap" in drift.describe(stopped)
    assert drift.slows_because_of(stopped, variant(FLAT)) == "inconclusive"
