import copy
import gc
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.remedies import PackedList

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
values = st.recursive(
    st.none() | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def blocks():
    """The inodes of the blocks that this process maps or holds open."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    name = "memfd:PackedList" if hasattr(os, "memfd_create") else f"{tempfile.gettempdir()}/#"
    found = {int(line.split()[4]) for line in maps if name in line}
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return found | {link.stat().st_ino for link in links if name in str(link.readlink())}


def test_it_works_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert list(PackedList(["a", {"b": 1}])) == ["a", {"b": 1}]


@given(st.lists(values, max_size=12), st.slices(12), st.slices(12))
def test_reads_as_the_list_does(items, first, second):
    packed = PackedList(iter(items))
    assert list(packed) == items
    assert [packed[i] for i in range(-len(items), len(packed))] == items * 2
    assert list(reversed(packed)) == items[::-1]
    assert list(packed[first][second]) == items[first][second]
    assert list(pickle.loads(pickle.dumps(packed[first]))) == items[first]


def test_nothing_changes_it():
    items = [{"age": 1}, {"age": 2}]
    packed = PackedList(items)
    items[0]["age"] = packed[1]["age"] = 9
    with pytest.raises(TypeError, match="assignment"):
        random.shuffle(packed)
    assert list(packed) == [{"age": 1}, {"age": 2}]
    assert copy.deepcopy(packed) is packed


def test_arrays_come_out_writable_and_apart_from_the_block():
    packed = PackedList([np.zeros(4)])
    packed[np.int64(0)][:] = 1
    assert not packed[0].any()


def test_a_pickled_slice_holds_no_other_item():
    assert b"held out" not in pickle.dumps(PackedList(["train", "held out"])[:1])


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="item 1 can't be pickled"):
        PackedList([0, lambda: 0])
    with pytest.raises(TypeError, match="items is one dict"):
        PackedList({"image": "a.nii"})
    with pytest.raises(IndexError, match="index 2 is out of range for 2 items"):
        PackedList([0, 1])[2]
    with pytest.raises(TypeError, match="'str'"):
        PackedList([0, 1])["image"]


@linux
def test_the_block_goes_with_its_last_user():
    gc.collect()
    before = blocks()
    with pytest.raises(TypeError):
        PackedList([0, lambda: 0])
    tail = PackedList(range(5))[3:]
    assert len(blocks() - before) == 1
    assert list(tail) == [3, 4]
    del tail
    assert blocks() == before


def report(parts, pipe):
    pipe.recv()
    pipe.send((blocks(), [list(part) for part in parts]))


@linux
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_maps_the_same_block_and_outlives_the_original(method):
    context, before = multiprocessing.get_context(method), blocks()
    packed = PackedList(range(4))
    (block,) = blocks() - before
    ours, theirs = context.Pipe()
    worker = context.Process(target=report, args=([packed[:1], packed[1:]], theirs))
    worker.start()
    theirs.close()
    del packed
    assert block not in blocks()
    ours.send("go")
    held, read = ours.recv()
    worker.join()
    assert held - before == {block}
    assert read == [[0], [1, 2, 3]]


def growth_on_reading(items, pipe):
    before = psutil.Process().memory_full_info().uss
    for _ in items:
        pass
    pipe.send(psutil.Process().memory_full_info().uss - before)


@linux
def test_a_forked_reader_copies_a_plain_list_but_not_this_one():
    context, growth = multiprocessing.get_context("fork"), {}
    for kind in (PackedList, list):
        items = kind(f"{i:0400}" for i in range(200_000))
        ours, theirs = context.Pipe()
        worker = context.Process(target=growth_on_reading, args=(items, theirs))
        worker.start()
        theirs.close()
        growth[kind] = ours.recv()
        worker.join()
    assert growth[list] > 200_000 * 400
    assert growth[PackedList] < 0.05 * growth[list]


@linux
def test_a_killed_owner_leaves_no_file(tmp_path):
    script = (
        "import os; from repro.remedies import PackedList; packed = PackedList(range(9)); "
        "print(*(os.stat(fd).st_nlink for fd in [packed._block.descriptor]), flush=True); "
        "os.kill(os.getpid(), 9)"
    )
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL
    assert done.stdout.split() == ["0"]
    assert not list(tmp_path.iterdir())


@pytest.fixture
def files(samples):
    names = [("t2", "t2_seg-manual"), ("t2", "t2_seg-manual_labeled")]
    return [[samples / f"volumes/sct/{name}.nii.gz" for name in pair] for pair in names]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_torchio_loads_the_same_subjects(files, method):
    import torchio as tio

    subjects = [
        tio.Subject(image=tio.ScalarImage(image), label=tio.LabelMap(label), age=age)
        for age, (image, label) in enumerate(files)
    ]
    dataset = tio.SubjectsDataset(PackedList(subjects))
    loader = tio.SubjectsLoader(dataset, num_workers=1, multiprocessing_context=method)
    for batch, subject in zip(loader, subjects, strict=True):
        assert int(batch["age"][0]) == subject.age
        for key in ("image", "label"):
            assert batch[key]["data"][0].equal(subject[key].data)
            assert np.array_equal(batch[key]["affine"][0], subject[key].affine)


def test_both_queues_take_it(files):
    import torchio as tio

    from repro.remedies import PatchQueue

    subjects = (tio.Subject(image=tio.ScalarImage(files[0][0]), age=age) for age in range(2))
    dataset, sampler = tio.SubjectsDataset(PackedList(subjects)), tio.UniformSampler(8)
    for queue in (
        tio.Queue(dataset, 4, 2, sampler),
        PatchQueue(dataset, sampler=sampler, samples_per_volume=2, max_bytes=2**20),
    ):
        assert sorted(int(batch["age"][0]) for batch in tio.SubjectsLoader(queue)) == [0, 0, 1, 1]


@pytest.mark.parametrize("name", ["Dataset", "CacheDataset"])
def test_monai_loads_the_same_items(files, name):
    import monai

    items = [{"image": image, "label": label} for image, label in files]
    load = monai.transforms.LoadImaged(["image", "label"])
    loader = monai.data.DataLoader(getattr(monai.data, name)(PackedList(items), load), 1)
    for batch, item in zip(loader, items, strict=True):
        assert batch["label"][0].equal(load(item)["label"])
