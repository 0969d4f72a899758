"""The rules for growth and limits, on constructed records of 20 s in four epochs."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repro.analysis.diagnosis.curves import steady_growth
from repro.analysis.units import GIB, MIB
from repro.records import Failure
from tests.diagnosis.build import WORKER, causes, loader, machine, top, trial


def private(curve):
    return lambda t: {"anon_bytes": int(GIB + curve(t) * MIB)}


@pytest.mark.parametrize(("who", "named"), [("trainer", "the trainer"), ("worker", "worker 101")])
def test_a_leak_names_its_process_and_the_time_left(who, named):
    finding = top(trial(**{who: private(lambda t: 32 * t)}))
    assert finding.cause == "memory-leak"
    assert finding.culprit.startswith(named)
    assert "160 MiB an epoch" in finding.evidence
    assert "about 17 minutes" in finding.evidence  # 32 GiB at 32 MiB a second


@pytest.mark.parametrize(
    "curve",
    [
        pytest.param(lambda t: 2000 * min(t, 5), id="filled in the first epoch"),
        pytest.param(lambda t: 2000 * (1 - 0.5 ** (t / 5)), id="halving each epoch"),
        pytest.param(lambda t: 2000 * (t > 12), id="one jump"),
        pytest.param(lambda t: 500 * (t % 5), id="freed each epoch"),
        pytest.param(lambda t: 500 * math.sin(t / 2), id="a slow wave"),
        pytest.param(lambda t: t, id="the allocator settling"),
    ],
)
def test_memory_that_stays_bounded_is_no_leak(curve):
    assert causes(trial(worker=private(curve))) == []


@settings(max_examples=50, derandomize=True)
@given(st.integers(0, 10**6))
def test_churn_neither_makes_nor_hides_growth(seed):
    noise = random.Random(seed)
    churn = [(t, noise.uniform(0, 100)) for t in range(80)]
    assert steady_growth(churn) is None
    assert steady_growth([(t, y + 10 * t) for t, y in churn]).rate == pytest.approx(10, rel=0.2)


def test_copied_pages_raise_uss_alone_and_a_cache_raises_both():
    def uss(t):
        return {"uss_bytes": {WORKER: int(min(t, 5) * 100 * MIB)}}

    finding = top(trial(memory=uss))
    assert (finding.cause, finding.culprit) == ("copy-on-write", "Scans")
    assert causes(trial(memory=uss, worker=private(lambda t: min(t, 5) * 100))) == []
    assert causes(trial(loader(start_method="spawn"), memory=uss)) == []


def test_the_pinned_pool_is_a_fault_only_while_it_grows():
    def pool(until_s):
        return lambda t: {"pinned_bytes": int(1 + min(t, until_s) // 3) * GIB}

    finding = top(trial(sample=pool(20)))
    assert finding.cause == "pinned-growth"
    assert "from 2 GiB to 7 GiB" in finding.evidence
    assert causes(trial(sample=pool(4))) == []


def slowing(counters):
    """Epochs of 5 s, and then of 15 s, in which these counters rise so much a second."""
    record = loader(epochs=2)
    record.epochs += loader(epochs=2, step_s=0.3, start_s=10.02).epochs

    def kernel(t):
        return {"kernel": {name: int(rate * max(0, t - 10)) for name, rate in counters.items()}}

    return trial(record, sample=kernel)


@pytest.mark.parametrize(
    ("counter", "culprit"),
    [("allocstall", "reclaim"), ("pswpin", "swap"), ("compact_stall", "compaction")],
)
def test_pressure_is_a_slow_down_that_the_kernels_stalls_account_for(counter, culprit):
    finding = top(slowing({counter: 500, "pressure_memory_us": 500_000}))
    assert (finding.cause, finding.culprit) == ("memory-pressure", culprit)
    assert finding.cost_s == pytest.approx(10)
    assert causes(slowing({counter: 500, "pressure_memory_us": 100})) == []


def test_a_slow_down_without_stalls_is_not_pressure():
    assert causes(slowing({})) == []


def test_dev_shm_counts_only_when_this_run_fills_it():
    def used(t):
        return {"dev_shm_bytes": int(t * 100 * MIB)}

    finding = top(trial(sample=used, memory=lambda t: {"shared_bytes": int(t * 100 * MIB)}))
    assert finding.cause == "shared-memory-limit"
    assert "about 5 minutes" in finding.evidence
    assert causes(trial(sample=used)) == []


def test_a_small_dev_shm_that_is_nearly_full():
    record = trial(
        sample=lambda t: {"dev_shm_bytes": 60 * MIB}, memory=lambda t: {"in_flight_bytes": 60 * MIB}
    )
    assert causes(record, machine(dev_shm_bytes=64 * MIB)) == ["shared-memory-limit"]
    assert causes(record) == []


def test_a_full_dev_shm_comes_before_the_death_that_it_caused():
    record = trial(loader(batch_bytes=50 * MIB), failure=Failure(kind="Error", signal="SIGBUS"))
    assert causes(record, machine(dev_shm_bytes=64 * MIB)) == [
        "shared-memory-limit",
        "worker-killed",
    ]
    assert causes(record) == ["worker-killed"]


def test_open_files_are_held_against_the_processs_own_limit():
    record = trial(worker=lambda t: {"open_files": int(20 + 10 * t)})
    record.processes[1].open_files_limit = 620
    finding = top(record)
    assert finding.cause == "descriptor-leak"
    assert "reached 220, of a limit of 620" in finding.evidence
    assert "about 40 s" in finding.evidence
    assert causes(trial(worker=lambda t: {"open_files": 300})) == []


def test_a_temporary_caught_in_uss_alone_is_no_copy():
    record = trial(memory=lambda t: {"uss_bytes": {WORKER: 500 * MIB}})
    record.loaders[0].fetches[5].allocated_bytes = 480 * MIB
    assert causes(record) == []


def test_a_heap_that_fragments_under_large_temporaries_is_no_leak():
    record = trial(worker=private(lambda t: 10 * t))
    assert causes(record) == ["memory-leak"]
    record.loaders[0].fetches[4].allocated_bytes = 90 * MIB
    assert causes(record) == []
