"""What both remedies promise when things go wrong."""

import gc
import multiprocessing
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torchio as tio
from torch.utils.data import DataLoader

from repro.remedies import SharedBatchLoader

from .support import Once, Volumes, die, footprint, patch_queue, unreadable_scan

ROOT = Path(__file__).parents[2]


def shared_loader(fault=None, **options):
    dataset = Volumes(24, fault=fault)
    return SharedBatchLoader(DataLoader(dataset, batch_size=2, num_workers=2, **options))


def queue_loader(fault=None, **options):
    return tio.SubjectsLoader(patch_queue(transform=fault, **options), batch_size=2)


both = pytest.mark.parametrize("make", [shared_loader, queue_loader])
persistent_or_not = pytest.mark.parametrize("persistent", [False, True])


def batches(loader):
    return sum(1 for _ in loader)


@both
def test_a_workers_exception_arrives_with_its_traceback(make, tmp_path, left_behind):
    loader = make(Once(unreadable_scan, tmp_path))
    with pytest.raises(ValueError, match=r"(?s)in unreadable_scan.*this scan is unreadable"):
        for batch in loader:
            del batch
    assert not left_behind()
    assert batches(loader) == 12


@both
@persistent_or_not
def test_a_killed_worker_is_an_error(make, persistent, tmp_path, left_behind):
    loader = make(Once(die, tmp_path), persistent_workers=persistent)
    with pytest.raises(RuntimeError, match=r"worker.*(killed|exited unexpectedly)"):
        batches(loader)
    assert batches(loader) == 12
    del loader
    assert not left_behind()


@both
def test_leaving_early_leaves_nothing_and_the_next_epoch_is_whole(make, left_behind):
    loader = make()
    for batch in loader:
        assert len(multiprocessing.active_children()) >= 2
        del batch
        break
    assert not left_behind()
    with pytest.raises(KeyboardInterrupt):
        for batch in loader:
            del batch
            raise KeyboardInterrupt
    assert not left_behind()
    assert batches(loader) == 12


@both
def test_persistent_workers_start_whole_after_an_early_exit(make, left_behind):
    loader = make(persistent_workers=True)
    for _ in range(2):
        next(iter(loader))
        assert batches(loader) == 12
    (loader if make is shared_loader else loader.dataset).close()
    assert not left_behind()


@both
def test_workers_that_the_garbage_collector_finds_end_by_themselves(make, left_behind):
    cycle = [make(persistent_workers=True)]
    cycle.append(cycle)
    batches(cycle[0])
    workers = multiprocessing.active_children()
    for worker in workers:
        worker.terminate = lambda: pytest.fail("the worker was never told to end")
    del cycle
    gc.collect()
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert not left_behind()


@both
def test_two_loops_at_once_are_each_whole(make):
    loader = make()
    assert batches(zip(loader, loader, strict=True)) == 12


def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang():
    loader = DataLoader(Volumes(), num_workers=1, collate_fn=lambda samples: lambda: samples)
    with pytest.raises(AttributeError, match="local object"):
        batches(SharedBatchLoader(loader))


def test_the_loaders_timeout_is_kept():
    with pytest.raises(RuntimeError, match="timed out"):
        batches(shared_loader(lambda: time.sleep(0.5), timeout=0.05))


FULL = """
import multiprocessing, os
from tests.transfer.test_faults import *

filler = open("/dev/shm/filler", "wb")
for free_pages in (0, 40):
    for make in (shared_loader, queue_loader):
        os.posix_fallocate(filler.fileno(), 0, 2**23 - 4096 * free_pages)
        loader = make()
        with pytest.raises(RuntimeError, match="/dev/shm is full"):
            batches(loader)
        assert not multiprocessing.active_children()
        assert os.listdir("/dev/shm") == ["filler"], os.listdir("/dev/shm")
        filler.truncate(0)
        assert batches(loader) == 12
        deadline = time.monotonic() + 30
        while used_bytes := shutil.disk_usage("/dev/shm").used:  # The queues' threads end soon.
            assert time.monotonic() < deadline, used_bytes
            time.sleep(0.01)
"""


def test_a_full_dev_shm_is_a_clear_error():
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=8m tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*private, mount]).returncode:
        pytest.skip("needs a private mount namespace")
    command = [*private, f'{mount} && exec "$0" -c "$1"', sys.executable, FULL]
    subprocess.run(command, check=True, cwd=ROOT, timeout=300)


ABANDON = """
import os, sys
from tests.transfer.test_faults import *

loops = [iter(make()) for make in (shared_loader, queue_loader)]
held = [next(loop) for loop in loops]
print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
if sys.argv[1] == "killed":
    die()
"""


@pytest.mark.slow
@pytest.mark.parametrize("end", ["exits", "killed"])
def test_no_worker_outlives_a_trainer_that_ends_mid_epoch(end):
    command = [sys.executable, "-c", ABANDON, end]
    # The workers share the pipes, so this returns only when they have ended too.
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert len(run.stdout.split()) == 4
    assert run.returncode == (0 if end == "exits" else -9)
    assert end == "killed" or "Traceback" not in run.stderr


@pytest.mark.slow
@both
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(make, method, left_behind):
    assert batches(make(multiprocessing_context=method)) == 12
    assert not left_behind()


@pytest.mark.slow
@both
@persistent_or_not
def test_memory_and_open_files_stay_flat_over_200_epochs(make, persistent):
    loader, readings = make(persistent_workers=persistent), []
    for epoch in range(200):
        if epoch % 10 == 5:
            next(iter(loader))
        else:
            assert batches(loader) == 12
        if epoch % 10 == 9:
            readings.append((*footprint(), psutil.Process().num_threads()))
    files, private_bytes, threads = zip(*readings[2:], strict=True)
    # An epoch moves 2 MB, so keeping one patch or batch in each would add 13 MB or more.
    assert min(private_bytes[-4:]) - max(private_bytes[:4]) < 6e6
    assert min(files[-4:]) <= max(files[:4]) + 8
    assert min(threads[-4:]) <= max(threads[:4])
