import multiprocessing
import os
import pickle
import platform
import random
import re
import sys
import time
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchio as tio
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset

from repro.remedies import PatchQueue
from repro.remedies.patch_queue.budget import Budget
from repro.remedies.patch_queue.crew import Worker
from repro.remedies.patch_queue.cutting import Cutter
from repro.remedies.patch_queue.line import Line
from repro.remedies.patch_queue.plan import Job, share
from repro.remedies.patch_queue.storage import Store, Stored

from .support import PATCH_BYTES, SIDE, patch_queue, shared_buffers, signature, subject


def assert_cut_from(patch, whole):
    i, j, k, *stop = patch.location.tolist()
    for name, image in whole.get_images_dict(intensity_only=False).items():
        assert type(patch[name]) is type(image)
        expected = image.data[:, i : stop[0], j : stop[1], k : stop[2]]
        torch.testing.assert_close(patch[name].data, expected, rtol=0, atol=0)
        np.testing.assert_allclose(patch[name].affine[:, :3], image.affine[:, :3])
        np.testing.assert_allclose(patch[name].affine[:, 3], image.affine @ [i, j, k, 1])


@pytest.mark.parametrize(
    ("workers", "budget_patches", "each"),
    [(0, 3, 4), (1, 4, 4), (2, 5, 9), (3, 999, 4), (8, 30, 2)],
)
def test_each_epoch_has_every_subjects_patches(workers, budget_patches, each):
    queue = patch_queue(
        num_workers=workers, max_bytes=budget_patches * PATCH_BYTES, samples_per_volume=each
    )
    first, second = list(queue), list(queue)
    assert len(queue) == 6 * each
    assert signature(first) != signature(second)
    for epoch in (first, second):
        assert Counter(patch.number for patch in epoch) == dict.fromkeys(range(6), each)
    for patch in first + second:
        assert_cut_from(patch, subject(patch.number))


@pytest.mark.parametrize("sampler", [tio.UniformSampler(24), tio.LabelSampler(24, "label")])
def test_real_scans_of_different_types_and_orientations(samples, sampler):
    names = [
        ("sct/t2.nii.gz", "sct/t2_seg-manual_labeled.nii.gz"),
        ("totalseg/example_ct_sm.nii.gz", "totalseg/example_seg.nii.gz"),
        ("niivue/CT_pitch.nii.gz", "niivue/CT_pitch.nii.gz"),
        ("nibabel/example4d.nii.gz", "nibabel/example4d.nii.gz"),
    ]
    folder = samples / "volumes"
    subjects = [
        tio.Subject(image=tio.ScalarImage(folder / a), label=tio.LabelMap(folder / b), number=i)
        for i, (a, b) in enumerate(names)
    ]
    patches = list(patch_queue(subjects=subjects, sampler=sampler))
    assert len(patches) == 16
    for patch in patches:
        assert_cut_from(patch, subjects[patch.number])


def draw_from_all(subject):
    time.sleep(random.SystemRandom().random() / 50)
    subject["draws"] = (torch.rand(()).item(), np.random.rand(), random.random())
    subject.update_attributes()
    return subject


@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"persistent_workers": True}])
def test_seeded_runs_repeat_however_quick_the_workers_are(options):
    queue = patch_queue(transform=draw_from_all, **options)

    def run(seed):
        torch.manual_seed(seed)
        patches = [*queue, *queue]
        return signature(patches), [patch.draws for patch in patches]

    first = run(0)
    assert run(0) == first != run(1)
    assert [len(set(draws)) for draws in zip(*first[1], strict=True)] == [12] * 3


def slow_storage(subject):
    started = time.monotonic()
    time.sleep(1)
    subject["loaded"] = (started, time.monotonic(), os.getpid())
    subject.update_attributes()
    return subject


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every worker loads")
def test_workers_beyond_the_cores_load_only_when_a_core_is_idle(monkeypatch):
    def epoch():
        torch.manual_seed(0)
        return list(patch_queue(8, slow_storage, num_workers=8))

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    waiting = epoch()
    starts, ends, _ = zip(*(patch.loaded for patch in waiting), strict=True)
    assert max(sum(a <= t < b for a, b in {*zip(starts, ends, strict=True)}) for t in starts) > 4

    monkeypatch.setattr(Worker, "computing", True)
    computing = epoch()
    assert len({patch.loaded[2] for patch in computing}) == 2
    assert signature(computing) == signature(waiting)


def test_a_line_that_had_to_grow_stays_as_long(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    started = []
    # Stand-ins for workers on slow storage, whose first subjects come once all have started.
    messages = SimpleNamespace(arrives_within=lambda seconds: len(started) >= 6)
    workers = [
        SimpleNamespace(start=started.append, computing=False, messages=messages) for _ in range(6)
    ]
    line = Line(workers, list(range(20)), cutting=2)
    for done in range(10):
        line.next_to_send()
        assert started == list(range(done + 6))
        line.served(finished=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_worker_is_seen_to_compute_and_to_rest():
    def spin(subject):
        until = time.monotonic() + 1
        while time.monotonic() < until:
            pass
        return subject

    def soon(computing):
        return any(time.sleep(0.01) or worker.computing == computing for _ in range(3000))

    queue = patch_queue(transform=spin)
    worker = Worker(Cutter(queue.subjects_dataset, queue.sampler, Budget(10**8, 1)), "fork")
    worker.start(Job(0, 1, 0))
    assert soon(computing=True)
    assert next(worker.messages).ends_subject
    assert soon(computing=False)
    worker.messages.close()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the advice is given through glibc")
def test_spare_memory_is_hidden_from_new_workers_and_from_no_other_fork():
    def seen_by_a_fork(array):
        if not (pid := os.fork()):
            os._exit(int(array[2**16 : -(2**16)].max()))
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    store, patch = Store(), Stored(b"", [np.full(2**21, 7, np.uint8)])
    held = store.copy(patch, spare_bytes=2**30).parts[0]
    store.copy(patch, spare_bytes=2**30)
    [spare] = store._spare
    with store.hidden_from_forks():
        assert (seen_by_a_fork(held), seen_by_a_fork(spare)) == (7, 0)
    store.rest()
    again = store.copy(patch, spare_bytes=2**30).parts[0]
    assert np.shares_memory(again, spare)
    assert seen_by_a_fork(again) == 7


def test_the_callers_random_numbers_are_left_alone():
    def after(workers):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        queue = patch_queue(transform=draw_from_all, num_workers=workers, max_bytes=5 * PATCH_BYTES)
        return [(torch.rand(()), np.random.rand(), random.random()) for _ in queue]

    assert after(0) == after(2)


def test_subjects_are_mixed_as_well_as_by_torchios_queue():
    def subjects_per_window(patches):
        numbers = [patch.number for patch in patches]
        return np.mean([len(set(numbers[i : i + 8])) for i in range(len(numbers) - 7)])

    torch.manual_seed(0)
    queue = patch_queue(40, samples_per_volume=5, max_bytes=40 * PATCH_BYTES)
    theirs = tio.Queue(queue.subjects_dataset, 40, 5, queue.sampler)
    expected = subjects_per_window(theirs[i] for i in range(len(theirs)))
    assert subjects_per_window(queue) > 0.95 * expected > 5


def test_shuffling_can_be_turned_off():
    queue = patch_queue(shuffle_subjects=False, shuffle_patches=False)
    assert [patch.number for patch in queue] == sorted(list(range(6)) * 4)


class Counting(tio.UniformSampler):
    def __init__(self, patch_size):
        super().__init__(patch_size)
        self.cut = multiprocessing.Value("i", 0)

    def extract_patch(self, *args):
        with self.cut.get_lock():
            self.cut.value += 1
        return super().extract_patch(*args)


@pytest.mark.parametrize(
    ("count", "each", "budget_patches"), [(4, 30, 5), (30, 4, 12), (9, 20, 60)]
)
def test_the_budget_holds_behind_a_slow_trainer(count, each, budget_patches):
    sampler, budget = Counting(SIDE), budget_patches * PATCH_BYTES
    queue = patch_queue(count, sampler=sampler, samples_per_volume=each, max_bytes=budget)
    sampler.cut.value, before, ahead = 0, shared_buffers(), []
    for taken, _ in enumerate(queue, 1):
        time.sleep(0.2 if taken == 1 else 0.002)
        ahead.append(sampler.cut.value - taken)
        assert len(shared_buffers().keys() - before.keys()) <= 2
    assert budget_patches / 2 < max(ahead) <= budget_patches


def test_the_bytes_held_stay_within_the_budget():
    big = [subject(i, (66, 66, 66)) for i in range(2)] * 6
    budget = 10 * 64**3 * 6
    queue = patch_queue(subjects=big, sampler=tio.UniformSampler(64), max_bytes=budget)
    before, shared_bytes = shared_buffers(), 0
    tracemalloc.start()
    for patch in queue:
        del patch
        time.sleep(0.005)
        new = [size for name, size in shared_buffers().items() if name not in before]
        shared_bytes = max(shared_bytes, sum(new))
    _, private_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    handed_over_bytes = 64**3 * 6
    assert budget / 2 < private_bytes + shared_bytes - handed_over_bytes <= budget


def test_it_refills_while_the_trainer_is_busy():
    sampler = Counting(SIDE)
    patches = iter(patch_queue(12, sampler=sampler))
    for _ in range(3):
        next(patches)
    deadline = time.monotonic() + 60
    while sampler.cut.value < 3 + 13:  # The shuffled part alone is 9 patches.
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_small_budget_is_refused_with_a_minimum_that_works():
    with pytest.raises(ValueError, match="max_bytes=1000 is too small") as refusal:
        patch_queue(max_bytes=1000)
    minimum = int(re.search(r"minimum is (\d+)", str(refusal.value))[1])
    assert len(list(patch_queue(max_bytes=minimum))) == 24
    with pytest.raises(ValueError, match="too small"):
        patch_queue(max_bytes=minimum - 1)


def test_a_later_subject_that_outgrows_the_budget_is_refused(left_behind):
    wide = tio.Subject(image=tio.ScalarImage(tensor=torch.zeros(20, 30, 30, 30)))
    with pytest.raises(ValueError, match=f"minimum is {5 * 20 * 4 * SIDE**3} bytes"):
        list(patch_queue(subjects=[subject(0), wide]))
    assert not left_behind()


def test_a_subjects_own_count_is_kept_through_subsets_and_concatenation():
    dataset = tio.SubjectsDataset(
        [subject(0), subject(1, num_samples=7), subject(2, num_samples=0)]
    )
    queue = PatchQueue(
        Subset(dataset, [1, 2]) + dataset,
        sampler=tio.UniformSampler(4),
        samples_per_volume=2,
        max_bytes=1e6,
        num_workers=2,
    )
    assert len(queue) == 16
    assert Counter(patch.number for patch in queue) == {0: 2, 1: 14}


def test_new_workers_see_a_new_transform_and_persistent_ones_are_kept(left_behind):
    queue = patch_queue()
    list(queue)
    assert not left_behind()
    queue.subjects_dataset.set_transform(tio.Clamp(0, 1))
    queue.persistent_workers = True
    assert max(patch.image.data.max() for patch in queue) == 1
    workers = left_behind()
    assert len(list(queue)) == len(pickle.loads(pickle.dumps(queue))) == 24
    assert left_behind() >= workers > set()
    del queue
    assert not left_behind()


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12).filter(any), st.integers(1, 9))
def test_ranks_get_equal_shares_of_every_patch(counts, world):
    counts = np.array(counts)
    shares = [share(counts, np.arange(len(counts))[::-1], rank, world) for rank in range(world)]
    assert len({sum(n for _, n in pairs) for pairs in shares}) == 1
    extra = -counts
    for index, patches in (pair for pairs in shares for pair in pairs):
        extra[index] += patches
    assert extra.min() >= 0
    assert extra.sum() < world


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_in_the_outer_loader_are_refused(persistent):
    patches = iter(tio.SubjectsLoader(patch_queue(), num_workers=1, persistent_workers=persistent))
    with pytest.raises(RuntimeError, match="leave the loader at num_workers=0"):
        next(patches)
    patches._shutdown_workers()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_bytes": "2GB"}, TypeError, "max_bytes='2GB'"),
        ({"num_workers": -1}, ValueError, "num_workers=-1"),
        ({"samples_per_volume": 0}, ValueError, "samples_per_volume=0"),
        ({"sampler": 24}, TypeError, "sampler=24"),
        ({"sampler": tio.UniformSampler(31)}, RuntimeError, "larger than image"),
        (
            {"sampler": tio.GridSampler(subject(0), 26), "samples_per_volume": 5},
            ValueError,
            "ran out before giving 5 patches",
        ),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        list(patch_queue(**options))
