"""Verdicts and predictions, on numbers whose answer is known."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from repro.analysis import metrics, units
from repro.analysis.change import change_between, exceeds
from repro.analysis.epoch_model import predict_epoch_s
from repro.analysis.metrics import Spread
from repro.analysis.tables import comparison_table, sparkline
from repro.records import Comparison, Epoch, Loader, Memory, Sample, Trial, Variant


def between(before, after):
    return change_between(Spread(tuple(before)), Spread(tuple(after)))


@given(*[st.lists(st.floats(0.1, 10), min_size=3, max_size=6, unique_by=lambda x: round(x, 2))] * 2)
def test_the_interval_is_welchs(before, after):
    wanted = stats.ttest_ind(np.log(after), np.log(before), equal_var=False).confidence_interval()
    found = between(before, after)
    assert np.log([found.low, found.high]) == pytest.approx(list(wanted), rel=1e-3, abs=1e-4)


def test_error_rates_at_three_percent_noise():
    draws = np.random.default_rng(0).lognormal(0, 0.03, (1000, 2, 3))
    assert np.mean([between(a, 1.2 * b).verdict == "slower" for a, b in draws]) > 0.95
    assert np.mean([between(a, b).verdict != "inconclusive" for a, b in draws]) < 0.05


def test_too_few_repeats_decide_nothing():
    found = between([1, 1], [9, 9])
    assert {found.verdict, *map(found.judge, ("slower", "faster", "same"))} == {"inconclusive"}
    assert exceeds(Spread((9, 9)), 1) == "inconclusive"


@pytest.mark.parametrize(
    ("after", "slower", "same"),
    [
        ([2, 2.02, 1.98], "reproduced", "not reproduced"),
        ([1, 1.01, 0.99], "not reproduced", "reproduced"),
        ([0.5, 1, 2], "inconclusive", "inconclusive"),
    ],
)
def test_claims_are_judged(after, slower, same):
    found = between([1, 1.01, 0.99], after)
    assert (found.judge("slower"), found.judge("same")) == (slower, same)


@pytest.mark.parametrize(
    ("options", "epoch_s"),
    [
        ({"workers": 0, "cores": 8}, 8 * 1.25),
        ({"workers": 1, "cores": 8}, 8 + 0.25),
        ({"workers": 4, "cores": 8}, 1 + 8 * 0.25),
        ({"workers": 4, "cores": 2}, 4 + 4 * 0.25),
        ({"workers": 1, "cores": 1, "step_uses_cpu": True}, 8 * 1.25),
    ],
)
def test_the_epoch_model_on_cases_worked_by_hand(options, epoch_s):
    assert predict_epoch_s(batches=8, fetch_s=1, step_s=0.25, **options) == pytest.approx(epoch_s)


def trial(*epochs_s, outcome="finished"):
    epochs = [Epoch(start_s=0, batches=2, wait_s=each - 1, step_s=1) for each in epochs_s]
    memory = Memory(t_s=0, private_bytes=2**30, shared_bytes=0, file_bytes=0, in_flight_bytes=2**30)
    return Trial(outcome=outcome, loaders=[Loader(pid=1, number=0, epochs=epochs)], memory=[memory])


def test_a_table_leaves_out_warm_up_and_keeps_a_capped_variant():
    variants = [
        Variant(name="a", trials=[trial(50, each) for each in (4, 4.1, 3.9)]),
        Variant(name="b", trials=[trial(50, each) for each in (2, 2.1, 1.9)]),
        Variant(name="c", trials=[trial(3, outcome="memory cap")]),
    ]
    shown = (metrics.EPOCH, metrics.PEAK_PSS, metrics.PINNED)
    assert comparison_table(Comparison(title="", variants=variants), shown).rows == [
        ["a", "4 s (3.90–4.10)", "baseline", "2 GiB", "not available", "3"],
        ["b", "2 s (1.90–2.10)", "2× faster", "2 GiB", "not available", "3"],
        ["c", "", "stopped at the memory cap", "over 2 GiB", "", "0"],
    ]


def test_units_and_sparklines():
    assert list(map(units.seconds, (0.01234, 1234.5, math.nan))) == [
        "12.3 ms",
        "1,234 s",
        "not available",
    ]
    assert sparkline([0, 1, 7]) == "▁▂█"
    assert sparkline([0] * 99 + [1], 4) == "▁▁▁█"


@pytest.mark.parametrize(("busy_s", "warned"), [(11, False), (19, True), (None, False)])
def test_a_table_says_when_other_programs_were_busy(busy_s, warned):
    counts = {"processes": 1, "threads": 1, "rss_sum_bytes": 1}
    last = Sample(t_s=10, cpu_user_s=8, cpu_system_s=2, busy_s=busy_s, **counts)
    variant = Variant(name="a", trials=[Trial(samples=[last])])
    note = comparison_table(Comparison(title="", variants=[variant])).note
    assert ("Other programs kept 0.9 cores busy" in note) == ("Other" in note) == warned


@pytest.mark.parametrize(
    ("above", "below", "verdict"),
    [
        (3, 0, "reproduced"),
        (2, 1, "inconclusive"),
        (4, 1, "inconclusive"),
        (1, 5, "not reproduced"),
        (4, 2, "inconclusive"),
        (7, 2, "reproduced"),
        (6, 3, "inconclusive"),
    ],
)
def test_a_bound_is_judged_as_strictly_with_more_trials(above, below, verdict):
    assert exceeds(Spread((2,) * above + (0,) * below), 1) == verdict


def test_three_looks_at_equal_variants_seldom_call_them_different():
    draws = np.random.default_rng(0).lognormal(0, 0.1, (2000, 2, 9))
    called = [
        [between(a[:n], b[:n]).verdict != "inconclusive" for n in (3, 6, 9)] for a, b in draws
    ]
    assert np.any(called, 1).mean() < 0.11
