"""What the probe sees inside an unmodified PyTorch script, where the truth is planted."""

import sysconfig
import venv
from pathlib import Path

import pytest

from tests.watch.support import by_dataset, follow, share, trial_of, write

MIB = 2**20
SCRIPT = """
    import gc, importlib.util, os, time, weakref
    import numpy as np, torch
    from torch.utils.data import DataLoader, IterableDataset

    assert not importlib.util.find_spec("repro")
    path = os.path.join(os.path.dirname(__file__), "volume.npz")
    np.savez_compressed(path, volume=np.ones((256, 128, 128), np.float32))
    shared_rng = np.random.RandomState(0)

    def spin(seconds):
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass

    class Blur:
        def __call__(self, x):
            spin(0.004)
            return x + shared_rng.rand() + np.random.rand()

    class Train:
        transforms = [Blur()]
        def __len__(self):
            return 40
        def __getitem__(self, i):
            time.sleep(0.3 if i == 17 else 0)
            return self.transforms[0](np.zeros(2))

    class Validation:
        def __len__(self):
            return 4
        def __getitem__(self, i):
            return np.load(path)["volume"][:8, :8, :8].copy()

    class Stream(IterableDataset):
        def __iter__(self):
            yield from range(6)

    weight, train = torch.ones(1, requires_grad=True), Train()
    for epoch in range(3):
        batches = iter(DataLoader(train, 2, num_workers=2, sampler=range(40)))
        for _ in range(20):  # Like Lightning, it never asks past the end.
            next(batches)
            (weight * 2).sum().backward()
        del batches
        with torch.no_grad():
            for batch in DataLoader(Validation()):
                time.sleep(0.05)
    gc.disable()
    batches = iter(DataLoader(Stream(), 2))
    held = [weakref.ref(batches), *map(weakref.ref, batches)]
    del batches
    time.sleep(0.1)
    assert not any(one() is not None for one in held), "the probe keeps something alive"
"""


@pytest.fixture(scope="module")
def loaders(tmp_path_factory):
    """The script runs in an environment that has the libraries, but not repro."""
    folder = tmp_path_factory.mktemp("script")
    venv.create(folder / "env", symlinks=True)
    [packages] = folder.glob("env/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "repro" not in entry.name and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    trial = follow([str(folder / "env/bin/python"), write(folder, SCRIPT)])
    assert trial.exit_code == 0
    assert [loader.dataset for loader in trial.loaders] == ["Train", "Validation", "Stream"]
    return by_dataset(trial)


def test_loaders_built_anew_each_epoch_share_a_record(loaders):
    counts = {
        name: (one.instances, one.epoch_count, one.total.batches) for name, one in loaders.items()
    }
    assert counts == {"Train": (3, 3, 60), "Validation": (3, 3, 12), "Stream": (1, 1, 3)}


def test_training_is_told_from_validation_and_holds_none_of_its_time(loaders):
    train, validation = loaders["Train"], loaders["Validation"]
    assert (train.trains, train.grad_enabled) == (True, True)
    assert (validation.trains, validation.grad_enabled, validation.shuffle) == (False, False, False)
    for mine, theirs in zip(train.epochs, validation.epochs, strict=True):
        last = [batch for batch in train.batches if batch.start_s < theirs.start_s][-1]
        assert mine.start_s < last.start_s + last.wait_s + last.step_s < theirs.start_s + 0.01


def test_a_shared_generator_repeats_and_a_reseeded_one_does_not(loaders):
    def states(name):
        return [tuple(one.states) for one in loaders["Train"].draws if one.generator == name]

    assert len(states("shared_rng")) == 6 and len(set(states("shared_rng"))) == 1
    assert len(set(states("numpy.random"))) == 6
    assert sorted(one.epoch for one in loaders["Train"].draws) == [0] * 4 + [1] * 4 + [2] * 4
    assert loaders["Validation"].draws == []


def test_the_users_callable_and_the_reader_are_named(loaders):
    paths = [spot.path for spot in loaders["Train"].profile]
    assert ["Train.__getitem__", "Blur.__call__", "spin"] in paths
    assert share(loaders["Train"], lambda spot: spot.kind == "read") == 0
    assert share(loaders["Validation"], lambda spot: spot.kind == "read") > 0.7


def test_the_volume_behind_a_small_patch_shows(loaders):
    loader = loaders["Validation"]
    assert loader.batch_bytes == 4 * 8**3
    most = max(fetch.allocated_bytes or 0 for fetch in loader.fetches)
    assert most == pytest.approx(16 * MIB, rel=0.1)
    assert max(fetch.read_bytes or 0 for fetch in loader.fetches) > 15_000


def test_the_slowest_fetches_name_their_items(loaders):
    assert [fetch.items for fetch in loaders["Train"].slowest[:3]] == [[16, 17]] * 3


FAULTY = """
    import ctypes, os, signal, sys, threading
    from torch.utils.data import DataLoader

    lock = threading.Lock()
    lock.acquire()

    def read_locked():
        lock.acquire()

    def read_natively():
        ctypes.PyDLL(None).pause()  # It keeps the interpreter's lock.

    class Scans:
        def __len__(self):
            return 8
        def __getitem__(self, i):
            if i == 5 and sys.argv[1] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif i == 5:
                globals()[sys.argv[1]]()
            return i

    list(DataLoader(Scans(), num_workers=2))
"""


@pytest.mark.slow
@pytest.mark.parametrize("stuck", ["read_locked", "read_natively"])
def test_a_hang_gives_each_processs_stack(tmp_path, stuck):
    trial = trial_of(
        tmp_path, FAULTY, stuck, outcome="interrupted", until=lambda trial: len(trial.stacks) == 3
    )
    assert trial.loader.waiting_s > 1
    innermost = [frames[-1].partition(" in ")[2] for frames in trial.stacks.values()]
    assert len(innermost) == 3 and innermost.count(stuck) == 1
    assert "train.py" not in trial.model_dump_json()


@pytest.mark.slow
def test_a_killed_worker_has_its_signal_and_the_others_have_none(tmp_path):
    trial = trial_of(tmp_path, FAULTY, "kill", outcome="failed")
    [killed] = [process for process in trial.processes if process.signal]
    assert (killed.role, killed.signal) == ("worker", "SIGKILL")
    assert killed.loader == (trial.loaders[0].pid, trial.loaders[0].number)


@pytest.mark.slow
def test_a_leak_raises_resident_memory_and_copy_on_write_only_the_faults(tmp_path):
    source = """
        import time
        from torch.utils.data import DataLoader

        names = [str(i) * 20 for i in range(600_000)]

        class Touching:
            def __len__(self):
                return 30
            def __getitem__(self, i):
                time.sleep(0.1)
                return sum(map(len, names[i * 20_000 : (i + 1) * 20_000]))

        class Leaking(Touching):
            def __getitem__(self, i):
                time.sleep(0.1)
                kept.append(b"x" * 4_000_000)
                return i

        kept = []
        list(zip(DataLoader(Touching(), num_workers=1), DataLoader(Leaking(), num_workers=1)))
    """
    trial = trial_of(tmp_path, source)

    def rise(dataset, field):
        pid = by_dataset(trial)[dataset].fetches[0].pid
        values = [getattr(s.each[pid], field) for s in trial.samples if pid in s.each]
        return max(values) - values[0]

    assert rise("Leaking", "anon_bytes") > 70 * MIB
    assert rise("Touching", "anon_bytes") < 15 * MIB
    assert rise("Touching", "minor_faults") * 4096 > 50 * MIB
