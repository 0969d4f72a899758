"""The files survive kills, races and full disks, run no pickle, and are pruned with care."""

import multiprocessing
import os
import pickle
import resource
import signal
from fractions import Fraction
from pathlib import Path

import psutil
import pytest
import torch
from monai import transforms as mt

from repro.remedies import MappedCacheDataset
from repro.remedies.cache.entry import SIGNATURE, building

from .helpers import KEYS, assert_same, files, load, write_pair

FORK = multiprocessing.get_context("fork")


def in_processes(*targets):
    def single_threaded(target):
        torch.set_num_threads(1)  # The parent's OpenMP pool does not survive a fork.
        target()

    processes = [FORK.Process(target=single_threaded, args=[target]) for target in targets]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def killed_while_writing(dataset):
    def build():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        dataset[0]

    assert in_processes(build) == [-signal.SIGKILL]
    assert any(name.endswith(".partial") for name in files(dataset.cache_dir))


def test_a_killed_build_is_redone_and_cleared_away(items, cache_dir):
    dataset = MappedCacheDataset(items, load(), cache_dir)
    killed_while_writing(dataset)
    assert_same(dataset[0], load()(items[0]))
    assert [Path(name).suffix for name in files(cache_dir)] == [".mapped"]


def test_builders_at_once_compute_each_item_once(tmp_path, cache_dir):
    items, log = [write_pair(tmp_path, seed) for seed in range(6)], tmp_path / "log"

    def logged(image):
        with log.open("a") as file:
            file.write("x")
        return image

    dataset = MappedCacheDataset(items, [load(), mt.Lambdad("image", logged)], cache_dir)
    threads = lambda: dataset.build(num_workers=2, progress=False)  # noqa: E731
    assert in_processes(threads, threads, lambda: list(dataset)) == [0, 0, 0]
    for sample, item in zip(dataset, items, strict=True):
        assert torch.equal(sample["image"], load()(item)["image"])
    assert log.read_text() == "x" * 6
    assert len(files(cache_dir)) == 6


def test_a_full_disk_costs_only_time(items, cache_dir):
    dataset = MappedCacheDataset(items, load(), cache_dir)

    def with_little_room():
        # The kernel refuses the write part-way, as it does on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.warns(UserWarning, match="computed each time"):
            assert_same(dataset[0], load()(items[0]))
        with pytest.raises(OSError, match="too large"):
            dataset.build(progress=False)

    assert in_processes(with_little_room) == [0]
    assert not files(cache_dir)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:3],
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: data[:100] + data[200:],
        lambda data: data[:-50] + bytes(4) + data[-46:],
        lambda data: pickle.dumps({"image": 0}),
    ],
)
def test_a_damaged_entry_is_rebuilt(damage, items, cache_dir):
    dataset = MappedCacheDataset(items, load(), cache_dir)
    expected = dataset[0]
    (path,) = cache_dir.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert_same(dataset[0], expected)


def test_reading_runs_no_pickle_and_keeps_nothing_open(items, cache_dir, monkeypatch):
    steps = [load(), mt.RandCropByPosNegLabeld(KEYS, "label", 8)]
    list(MappedCacheDataset(items, steps, cache_dir))
    for name in ("pickle.load", "pickle.loads", "pickle.Unpickler", "torch.load"):
        monkeypatch.delattr(name)
    kept = list(MappedCacheDataset(items, steps, cache_dir))
    monkeypatch.undo()
    assert kept[0][0]["image"].shape == (1, 8, 8, 8)
    process = psutil.Process()
    held = [found.path for found in (*process.open_files(), *process.memory_maps())]
    assert not [path for path in held if path.startswith(str(cache_dir))]


def test_a_value_that_needs_pickle_is_served_but_not_stored(items, cache_dir):
    dataset = MappedCacheDataset([{**items[0], "dose": Fraction(1, 3)}], load(), cache_dir)
    with pytest.warns(UserWarning, match="fractions.Fraction"):
        assert dataset[0]["dose"] == Fraction(1, 3)
    assert not files(cache_dir)


def test_prune_deletes_only_what_is_outdated(items, tmp_path, cache_dir, loads):
    def cached(data, *steps):
        dataset = MappedCacheDataset(data, [load(), *steps], cache_dir)
        before = set(files(cache_dir))
        list(dataset)
        return dataset, set(files(cache_dir)) - before

    current, wanted = cached(items, mt.RandCropByPosNegLabeld(KEYS, "label", 8))
    named, also_wanted = cached(items, mt.Flipd(KEYS, 0))
    other_items = cached([write_pair(tmp_path, 7)], mt.Flipd(KEYS, 1))[1]
    old_pipeline = cached(items, mt.Flipd(KEYS, 1), mt.RandCropByPosNegLabeld(KEYS, "label", 8))[1]
    cached([gone := write_pair(tmp_path, 8)])
    Path(gone["image"]).unlink()
    killed_while_writing(MappedCacheDataset([write_pair(tmp_path, 9)], load(), cache_dir))

    lookalike = f"{'0' * 32}-{'0' * 32}.mapped"
    (cache_dir / lookalike).write_text("someone else's")
    (cache_dir / "notes.mapped").write_bytes(SIGNATURE)
    (cache_dir / lookalike.replace("0", "1")).mkdir()
    (cache_dir / lookalike.replace("0", "2")).symlink_to(cache_dir / "notes.mapped")
    foreign = {"notes.mapped", *(lookalike.replace("0", digit) for digit in "012")}
    sizes = {path.name: path.lstat().st_size for path in cache_dir.iterdir()}

    freed_bytes = current.prune(named)
    kept = wanted | also_wanted | other_items | foreign
    assert len(old_pipeline) == 4
    assert set(files(cache_dir)) == kept
    assert freed_bytes == sum(size for name, size in sizes.items() if name not in kept)
    loads.clear()
    list(current)
    assert not loads


def test_prune_spares_a_build_in_progress(items, cache_dir):
    dataset = MappedCacheDataset(items, load(), cache_dir)
    path = cache_dir / f"{'a' * 32}-{'b' * 32}.mapped"
    with building(path):
        partial = Path(f"{path}.{'c' * 16}.partial")
        partial.write_bytes(SIGNATURE)
        assert dataset.prune() == 0
        assert partial.exists()
