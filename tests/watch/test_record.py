"""The record stays small and exact over a long run, shown on constructed events."""

import json
import os
import time

import cloudpickle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.analysis import watched
from repro.measure.collector import Collector
from repro.measure.sampler import Sampler
from repro.measure.track import Track
from repro.records import Process
from tests.watch.support import trial_of

MS = 1_000_000


def collect(folder, lines):
    collector = Collector(folder, 0)
    for start in range(0, len(lines), 1000):
        with (folder / "events").open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines[start : start + 1000])
        collector.poll()
    trial = collector.trial(Sampler(os.getpid(), time.monotonic_ns()))
    collector.close()
    collector._events = None
    return trial, len(cloudpickle.dumps(collector))


def epochs(count, number=lambda epoch: 0):
    """Epochs of one batch, each from a new worker. The seventh's item is slow."""
    for epoch in range(count):
        t, worker, slow = epoch * 100 * MS, 10**7 + epoch, 50 * MS * (epoch == 7)
        spots = [[[[f"f{epoch}"], "", "compute"], [1, MS]]]
        fetch = ["fetch", None, t, t + MS + slow, MS, [epoch], {f"s{epoch}": [1, MS, MS]}]
        yield [worker, [[*fetch, False, None, spots], ["process", {"threads": {"torch": 1}}]]]
        yield [worker, [["draws", None, t, {"torch": [["a", "b"], 1]}]]]
        began = ["epoch", number(epoch), t, t + MS, [worker], False]
        batch = ["batch", number(epoch), t + MS, t + 3 * MS, 2, [0, 0], None]
        yield [1, [began, batch, ["end", number(epoch), t + 10 * MS, t + 10 * MS, True]]]


@pytest.mark.parametrize("count", [12_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_short_lived_workers_leave_a_small_record_with_exact_totals(tmp_path, count):
    trial, held_bytes = collect(tmp_path, list(epochs(count)))
    loader = trial.loader
    assert (loader.epoch_count, loader.total.samples) == (count, 2 * count)
    assert (loader.total.wait_s, loader.total.step_s) == pytest.approx((count * 3e-3, count * 7e-3))
    assert sum(stage.calls for stage in loader.stages.values()) == count
    assert sum(spot.hits for spot in loader.profile) == count
    assert loader.slowest[0].items == [7]
    assert len(trial.model_dump_json()) < 600_000 and held_bytes < 1_000_000
    assert watched.figures(trial) and watched.tables(trial)


def test_short_lived_loaders_make_room_and_the_long_one_stays(tmp_path):
    trial, held_bytes = collect(tmp_path, list(epochs(3000, lambda epoch: epoch % 2 * epoch)))
    assert (trial.loader.number, trial.loader.epoch_count) == (0, 1500)
    assert len(trial.loaders) + trial.loaders_left_out == 1501
    assert len(trial.loaders) <= 48 and held_bytes < 3_000_000


def test_ended_processes_are_forgotten_but_for_a_killed_one():
    sampler = Sampler(os.getpid(), time.monotonic_ns())
    for pid in range(10**7, 10**7 + 5000):
        sampler.processes[pid] = Process(pid=pid, start_s=0, end_s=1)
    sampler.processes[10**7 + 2500].signal = "SIGKILL"
    sampler.prune()
    assert len(sampler.processes) == 101 and {os.getpid(), 10**7 + 2500} < set(sampler.processes)


@given(st.lists(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=5), max_size=5))
def test_an_epochs_waits_and_steps_add_up_to_the_time_that_passed(planned):
    track, t = Track(1, 0), 0
    for batches in planned:
        track.begin_epoch(t, 0)
        for wait, step in batches:
            track.add_batch(t, t + wait, 1, [0, 0], None)
            t += wait + step
    track.end_step(t)
    loader = track.record(t, None)
    assert loader.total.duration_s == t
    assert [epoch.batches for epoch in loader.epochs] == [len(one) for one in planned if one]


def test_a_child_that_copies_pages_has_its_uss_read(tmp_path):
    source = """
        import os, time

        block = bytearray(b"x") * (100 << 20)
        if not os.fork():
            block[::4096] = bytes(len(block) // 4096)
            time.sleep(1.5)
            os._exit(0)
        os.wait()
    """
    samples = trial_of(tmp_path, source).samples
    assert max(use.uss_bytes or 0 for one in samples for use in one.each.values()) > 64 << 20
