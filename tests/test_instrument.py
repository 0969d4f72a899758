"""The instrument, on pipelines whose true answers are planted."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from repro.measure.pipeline import READ, Pipeline, note
from repro.measure.steps import Sleep, UNet
from repro.measure.thinning import Thinned
from repro.measure.trials import Bench
from repro.probe import stage

MIB = 2**20


@pytest.fixture(scope="module")
def bench():
    with Bench() as bench:
        yield bench


class Items:
    def __init__(self, make, count):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def finished(bench, *args, **options):
    trial = bench.measure(Pipeline(*args, **options))
    assert trial.outcome == "finished", bench.traceback
    return trial


def growth(trial):
    return max(m.unreclaimable_bytes for m in trial.memory) - trial.memory[0].unreclaimable_bytes


def test_a_planted_wait_is_found_at_its_batch_in_any_iterable(bench):
    def batches():
        for index in range(5):
            start = time.monotonic()
            time.sleep(0.4 if index == 3 else 0)
            if index == 3:
                note(slept_s=time.monotonic() - start)
            yield np.zeros((2, 3))

    trial = finished(bench, batches, Sleep(0.05))
    loader, [epoch] = trial.loader, trial.loader.epochs
    assert loader.batches[3].wait_s == pytest.approx(trial.notes["slept_s"], rel=0.1)
    assert epoch.wait_s - loader.batches[3].wait_s < 0.2
    assert all(batch.step_s >= 0.05 for batch in loader.batches)
    assert (epoch.batches, epoch.samples, loader.batch_bytes) == (5, 10, 48)
    assert trial.stages[READ].calls == 5


def test_stages_and_cpu_are_timed_inside_workers(bench):
    def make(index):
        with stage("outer"):
            until = time.process_time() + 0.1
            with stage("spin"):
                while time.process_time() < until:
                    pass
        return index

    trial = finished(bench, lambda: DataLoader(Items(make, 4), num_workers=2), epochs=2)
    loader = trial.loader
    assert loader.stages["spin"].calls == loader.fetched.calls == 8
    assert loader.stages["spin"].cpu_s == pytest.approx(0.8, rel=0.05)
    assert loader.stages["outer"].cpu_s < 0.05
    assert sorted(fetch.items[0] for fetch in loader.fetches) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert len({fetch.pid for fetch in loader.fetches} - {loader.pid}) == 4
    assert trial.samples[-1].cpu_user_s + trial.samples[-1].cpu_system_s >= 0.75
    workers = [process for process in trial.processes if process.role == "worker"]
    assert workers and all(worker.threads["torch"] == 1 for worker in workers)


@pytest.mark.parametrize("kind", ["copy-on-write", "shared memory"])
def test_an_allocation_shared_between_workers_is_counted_once(bench, kind):
    def build(mib):
        block = torch.empty(mib * MIB, dtype=torch.uint8)
        block = (block if kind == "copy-on-write" else block.share_memory_()).numpy()
        block[:] = 1
        time.sleep(0.3)
        return DataLoader(Items(lambda index: int(block[::4096].sum()), 3), num_workers=3)

    small, large = (finished(bench, lambda n=n: build(n), Sleep(0.4)) for n in (1, 801))
    assert growth(large) - growth(small) == pytest.approx(800 * MIB, rel=0.05)
    assert max(sample.rss_sum_bytes for sample in large.samples) > 3 * 800 * MIB


def test_writing_to_imported_objects_costs_nothing_as_in_a_script(bench):
    def batches():
        gc.collect()  # It writes to every object that the template made.
        yield 0

    trial = finished(bench, batches, Sleep(0.3))
    [template] = [process.pid for process in trial.processes if process.role == "template"]
    copied_bytes = trial.memory[-1].uss_bytes[template] - trial.memory[0].uss_bytes[template]
    assert copied_bytes > 30 * MIB
    assert trial.memory[-1].private_bytes - trial.memory[0].private_bytes < copied_bytes / 5


def test_a_peak_that_lasts_a_second_is_caught(bench):
    def batches():
        block = np.ones(600 * MIB, np.uint8)
        time.sleep(1)
        del block
        yield 0

    assert growth(finished(bench, batches)) == pytest.approx(600 * MIB, rel=0.05)


def test_shared_memory_in_flight_is_counted(bench):
    def batches():
        queue = multiprocessing.Queue()
        queue.put(torch.zeros(200 * MIB, dtype=torch.uint8))
        queue.put(None)
        while queue._buffer:
            time.sleep(0.05)
        yield 0

    last = finished(bench, batches, Sleep(0.3)).memory[-1]
    assert last.in_flight_bytes == pytest.approx(200 * MIB, rel=0.05)


def test_a_planted_leak_shows_in_its_worker(bench):
    kept = []

    def make(index):
        kept.append((np.ones(40 * MIB, np.uint8), [os.dup(0) for _ in range(10)]))
        return index

    def build():
        return DataLoader(Items(make, 10), num_workers=1, persistent_workers=True)

    trial = finished(bench, build, Sleep(0.05))
    [worker] = [process.pid for process in trial.processes if process.role == "worker"]
    assert trial.memory[-1].uss_bytes[worker] == pytest.approx(400 * MIB, rel=0.1)
    assert trial.samples[-1].open_files - trial.samples[0].open_files >= 100


def test_the_memory_cap_stops_the_tree_and_keeps_the_curve(bench):
    def batches():
        kept = []
        for _ in range(200):
            kept.append(np.ones(20 * MIB, np.uint8))
            yield 0

    cap = finished(bench, list).memory[0].unreclaimable_bytes + 300 * MIB
    trial = bench.measure(Pipeline(batches, Sleep(0.02), memory_cap_bytes=cap))
    assert trial.outcome == "memory cap"
    assert cap < trial.memory[-1].unreclaimable_bytes < cap + 500 * MIB
    assert trial.loader.batches


def test_the_time_cap_leaves_no_process(bench):
    def build():
        return DataLoader(Items(lambda index: time.sleep(60), 4), num_workers=2)

    trial = bench.measure(Pipeline(build, time_cap_s=1.5))
    assert trial.outcome == "time cap"
    assert_gone([process.pid for process in trial.processes if process.role != "template"])


def assert_gone(pids):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert pids
    deadline = time.monotonic() + 20
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not list(filter(running, pids))


def test_failures_are_recorded_without_their_message(bench):
    def make(index):
        raise ValueError("cannot read Jane Roe")

    trial = bench.measure(Pipeline(lambda: DataLoader(Items(make, 2), num_workers=1)))
    assert (trial.outcome, trial.failure.kind) == ("failed", "ValueError")
    assert trial.failure.frames[-1].endswith("in make")
    assert "Jane" in bench.traceback and "Jane" not in trial.model_dump_json()


@pytest.mark.parametrize("victim", ["trial", "template", "worker"])
def test_a_killed_process_is_an_outcome_and_the_next_trial_runs(bench, victim):
    def build():
        pids = {"trial": os.getpid(), "template": os.getppid()}

        def make(index):
            os.kill(pids.get(victim) or os.getpid(), signal.SIGKILL)
            time.sleep(60)

        return DataLoader(Items(make, 2), num_workers=1)

    trial = bench.measure(Pipeline(build))
    assert trial.outcome == ("failed" if victim == "worker" else "killed")
    assert trial.failure.signal == (None if victim == "template" else "SIGKILL")
    assert_gone([process.pid for process in trial.processes if process.role != "template"])
    finished(bench, list)


def test_repeats_are_interleaved_each_in_its_own_process(bench):
    def build():
        note(pid=os.getpid(), at=time.monotonic(), draw=torch.rand(1).item())
        return []

    comparison = bench.compare({"a": Pipeline(build), "b": Pipeline(build)}, repeats=2)
    notes = [(t.notes, v.name) for v in comparison.variants for t in v.trials]
    assert [name for _, name in sorted(notes, key=lambda n: n[0]["at"])] == list("abba")
    assert len({each["pid"] for each, _ in notes}) == 4
    assert notes[0][0]["draw"] == notes[2][0]["draw"] != notes[1][0]["draw"]


def test_cell_definitions_reach_spawn_and_forkserver_workers():
    script = Path(__file__).parent / "scripts" / "cell_definitions.py"
    output = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert output.stdout.splitlines() == ["spawn Pair [0, 2] 2", "forkserver Pair [0, 2] 2"], output


def test_the_unet_step_learns():
    torch.manual_seed(0)
    step, batch = UNet(), {"image": {"data": torch.randn(1, 1, 18, 17, 16)}}
    losses = [step(batch) for _ in range(20)]
    assert losses[-1] < losses[0]


@given(st.lists(st.integers(), min_size=1, max_size=40), st.integers(1, 30))
def test_thinning_keeps_order_the_ends_and_the_peak(values, times):
    items = list(enumerate(values * times))
    thinned = Thinned(16, weight=lambda item: item[1])
    for item in items:
        thinned.append(item)
    kept = thinned.items()
    assert len(kept) <= 16 and kept == sorted(set(kept))
    assert kept[0] == items[0] and kept[-4:] == items[-4:]
    assert max(value for _, value in kept) == max(values)


def test_tensors_are_counted_in_metadata_too_and_once_each():
    import torch

    from repro.probe.loaders import _first_batch

    image, field = torch.zeros(2), torch.zeros(1)
    image.meta = {"dim": field, "operations": [{"size": torch.zeros(3)}]}
    assert _first_batch({"image": image, "again": (field, "text")})["batch_tensors"] == 3
