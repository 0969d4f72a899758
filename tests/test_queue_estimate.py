import multiprocessing
import sys
import time
from dataclasses import replace

import pytest
import torch
import torchio as tio
from hypothesis import given
from hypothesis import strategies as st

from repro.errors import InputError
from repro.estimate.queue import QueueEstimate, SubjectCost, estimate_queue
from repro.inputs.synthetic_volumes import brain_subject, ct_pair

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the estimate models Linux")
MIB = 2**20
COLIN = SubjectCost(181 * 217 * 181, (4, 2, 2), 9 * MIB, 130 * MIB, 190 * MIB)
THREAD = QueueEstimate(COLIN, 1000, 40, 5, tio.UniformSampler(128), 8, 2, 300 * MIB)


def brains(transform=None):
    files = brain_subject((20, 24, 20))
    subject = tio.Subject({key: tio.ScalarImage(path) for key, path in files.items()})
    return tio.SubjectsDataset([subject] * 3, transform)


def test_the_threads_arithmetic():
    assert THREAD.parts["patches"] == 40 * 128**3 * 8
    assert THREAD.parts["whole subjects"] == (2 * 8 + 1) * 181 * 217 * 181 * 8


def test_a_short_epoch_fills_neither_the_queue_nor_the_workers():
    parts = replace(THREAD, subjects=2).parts
    assert parts["patches"] <= 2 * 5 * THREAD.patch_bytes
    assert parts["workers' own memory"] == 2 * COLIN.resting_bytes + 6 * COLIN.new_bytes


def test_only_forked_workers_keep_old_patches_and_only_small_ones():
    assert THREAD.parts["last epoch's patches"] > 0
    assert replace(THREAD, num_workers=0).parts["last epoch's patches"] == 0
    assert replace(THREAD, sampler=tio.UniformSampler(260)).parts["last epoch's patches"] == 0


@given(
    st.sampled_from(["subjects", "max_length", "num_workers", "batch_size"]),
    st.integers(1, 60),
    st.integers(0, 20),
)
def test_more_never_takes_less(name, value, more):
    low, high = (replace(THREAD, **{name: n}).peak_bytes for n in (value, value + more))
    assert low <= high


def test_sizes_are_those_of_real_patches_after_the_transform(samples):
    paths = [samples / f"volumes/sct/{name}.nii.gz" for name in ("t2", "t2_seg-manual_labeled")]
    subject = tio.Subject(image=tio.ScalarImage(paths[0]), label=tio.LabelMap(paths[1]))
    dataset = tio.SubjectsDataset([subject], tio.Compose([tio.Pad(3), tio.OneHot()]))
    sampler = tio.UniformSampler((8, 9, 10))
    estimate = estimate_queue(dataset, 4, 2, sampler, loads=1)

    def size(subject):
        return sum(image.data.nbytes for image in subject.get_images(intensity_only=False))

    assert estimate.cost.size_bytes == size(dataset[0])
    assert estimate.patch_bytes == size(tio.Queue(dataset, 4, 2, sampler)[0])


def test_a_transforms_temporaries_are_found_and_nothing_is_disturbed():
    def wasteful(subject):
        held = b"x" * (200 * MIB)
        time.sleep(0.5)
        del held
        return subject

    state, children = torch.get_rng_state(), multiprocessing.active_children()
    cost = estimate_queue(brains(wasteful), 4, 2, tio.UniformSampler(8), loads=1).cost
    assert cost.busy_bytes - cost.resting_bytes == pytest.approx(200 * MIB, rel=0.1)
    assert torch.get_rng_state().equal(state)
    assert set(multiprocessing.active_children()) <= set(children)


def test_a_failing_transform_is_reported_and_leaves_no_worker():
    children = multiprocessing.active_children()
    with pytest.raises(ZeroDivisionError):
        estimate_queue(brains(lambda subject: 1 / 0), 4, 2, tio.UniformSampler(8))
    assert set(multiprocessing.active_children()) <= set(children)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"max_length": 0}, "max_length is 0"),
        ({"num_workers": 1.5}, "num_workers is 1.5"),
        ({"sampler": 96}, "sampler is 96"),
        ({"subjects_dataset": []}, "subjects_dataset is a list"),
        ({"loads": 0}, "loads is 0"),
    ],
)
def test_bad_input_is_named(wrong, message):
    good = {"max_length": 4, "samples_per_volume": 2, "sampler": tio.UniformSampler(8)}
    with pytest.raises(InputError, match=message):
        estimate_queue(**{"subjects_dataset": brains(), **good, **wrong})


def test_a_patch_that_does_not_fit_is_refused():
    with pytest.raises(RuntimeError, match="larger than image size"):
        estimate_queue(brains(), 4, 2, tio.UniformSampler(64))


@pytest.mark.slow
def test_a_real_queue_peaks_where_predicted():
    from benchmarks.bench_queue_estimate import Setting, row
    from repro.measure.trials import Bench

    # Without workers nothing depends on timing, so this holds on a loaded machine too.
    setting = Setting(ct_pair((200, 200, 100), suffix=".nii"), 6, 120, 40, 96, 0, 2)
    with Bench() as bench:
        found = row(bench, "", setting)
    assert found.met, found
