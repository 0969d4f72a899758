"""Each library's loaders, each start method, and several ranks, in unmodified scripts."""

import sys

import pytest

from repro.analysis import watched
from tests.watch.support import by_dataset, follow, share, trial_of, write

pytestmark = pytest.mark.slow

PLAIN = """
    import sys, time
    import numpy as np, torch
    from torch.utils.data import DataLoader

    class Scans:
        def __init__(self):
            self.rng = np.random.default_rng(0)
        def __len__(self):
            return 16
        def __getitem__(self, i):
            time.sleep(0.03)
            return self.rng.random(2)
"""


def drawn(trial):
    """The report's parts can be made, and its first table's rows."""
    assert watched.figures(trial) and "No loader" not in watched.summary(trial, [], True)["Verdict"]
    return [row[0] for row in watched.tables(trial)[0].rows]


def test_every_start_method(tmp_path):
    main = """
    if __name__ == "__main__":
        for method in ("fork", "spawn", "forkserver"):
            loader = DataLoader(
                Scans(), num_workers=1, multiprocessing_context=method, persistent_workers=True
            )
            list(loader), list(loader)
    """
    trial = trial_of(tmp_path, PLAIN + main)
    assert [loader.start_method for loader in trial.loaders] == ["fork", "spawn", "forkserver"]
    for loader in trial.loaders:
        assert loader.fetched.calls == loader.total.batches == 32
        assert loader.profile[0].path == ["Scans.__getitem__"]
        assert [draws.epoch for draws in loader.draws] == [0, 1]
        assert loader.draws[0].states[0] != loader.draws[1].states[0]
    assert not any(process.signal for process in trial.processes)


def test_ranks_under_torchrun(tmp_path):
    script = write(tmp_path, PLAIN + "\n    list(DataLoader(Scans(), num_workers=1))")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--standalone", "--local-addr=127.0.0.1"]
    trial = follow([*launch, *local, script])
    assert sorted((one.rank, one.fetched.calls) for one in trial.loaders) == [(0, 16), (1, 16)]
    assert drawn(trial) == [f"{n + 1}: DataLoader of Scans (rank {n})" for n in (0, 1)]


def test_lightning(tmp_path):
    main = """
    import lightning

    class Held(Scans):
        pass

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1).double()
        def training_step(self, batch, index):
            return self.layer(batch).sum()
        def validation_step(self, batch, index):
            pass
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        max_epochs=3, accelerator="cpu", logger=False, enable_checkpointing=False
    )
    trainer.fit(Model(), DataLoader(Scans(), 4, num_workers=1), DataLoader(Held(), 4))
    """
    loaders = by_dataset(trial_of(tmp_path, PLAIN + main))
    train, held = loaders["Scans"], loaders["Held"]
    assert (train.epoch_count, train.total.batches, train.trains) == (3, 12, True)
    assert (held.total.batches, held.trains) == (14, False)
    for mine, theirs in zip(train.epochs, held.epochs[1:], strict=True):
        assert mine.start_s + mine.duration_s < theirs.start_s + 0.01


def test_monai_and_the_mapped_cache(tmp_path):
    source = """
        import os
        import nibabel, numpy as np, torch
        from monai import data, transforms as t
        from repro.remedies import MappedCacheDataset, SharedBatchLoader

        os.chdir(os.path.dirname(__file__))
        voxels = np.random.rand(160, 160, 160).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), "scan.nii.gz")
        items = [{"image": "scan.nii.gz"}] * 4
        # bzip2 is so slow that reading outweighs all else, even where fresh memory is slow too.
        nibabel.save(nibabel.Nifti1Image(voxels[:100], np.eye(4)), "slow.nii.bz2")
        slow = [{"image": "slow.nii.bz2"}] * 4

        def steps():
            load = t.LoadImaged("image", reader="NibabelReader", ensure_channel_first=True)
            return t.Compose([load, t.RandSpatialCropd("image", 8)])

        def run(loader, epochs):
            for _ in range(epochs):
                list(loader)

        run(torch.utils.data.DataLoader(data.Dataset(slow, steps()), num_workers=2), 2)
        run(data.ThreadDataLoader(data.CacheDataset(items, steps(), progress=False)), 20)
        cached = MappedCacheDataset(items, steps(), "cache")
        run(SharedBatchLoader(data.DataLoader(cached, num_workers=2)), 2)
    """
    trial = trial_of(tmp_path, source)
    assert drawn(trial) == [
        "1: DataLoader of Dataset",
        "2: ThreadDataLoader of CacheDataset",
        "3: ThreadDataLoader of CacheDataset (feeds 2)",
        "4: SharedBatchLoader of MappedCacheDataset",
    ]
    plain, front, behind, shared = trial.loaders
    assert plain.stages["LoadImaged"].calls == 8
    assert share(plain, lambda spot: (spot.path, spot.kind) == (["LoadImaged"], "read")) > 0.5
    # PyTorch's loader leaves MONAI's generators as they were forked. MONAI's own seeds them.
    assert len({draws.states[0] for draws in plain.draws}) == 1 < len(plain.draws)
    assert len({draws.states[0] for draws in shared.draws}) == len(shared.draws) >= 4
    assert front.total.batches == behind.fetched.calls == 80
    assert share(behind, lambda spot: spot.kind == "copy") > 0.2
    assert (shared.epoch_count, shared.fetched.calls) == (2, 8)


def test_torchios_queue_and_ours(tmp_path):
    source = """
        import torch, torchio as tio
        from repro.remedies import PatchQueue

        subjects = [tio.Subject(ct=tio.ScalarImage(tensor=torch.rand(1, 48, 48, 48)))] * 4
        dataset = tio.SubjectsDataset(subjects, tio.RandomBlur())
        options = dict(sampler=tio.UniformSampler(8), samples_per_volume=4, num_workers=2)
        ours = PatchQueue(dataset, max_bytes=2e8, **options)
        for queue in (tio.Queue(dataset, 8, **options), ours):
            loader = tio.SubjectsLoader(queue, batch_size=2)
            for _ in range(3):
                list(loader)
    """
    trial = trial_of(tmp_path, source)
    assert drawn(trial) == [
        "1: SubjectsLoader of Queue",
        "2: DataLoader of SubjectsDataset (feeds 1)",
        "3: SubjectsLoader of PatchQueue",
        "4: PatchQueue of SubjectsDataset (feeds 3)",
    ]
    assert by_dataset(trial)["Queue"].refills.calls == 6
    assert [one.stages["RandomBlur"].calls for one in trial.loaders if one.inner] == [12, 12]


def test_batchgenerators(tmp_path):
    source = """
        import time
        import numpy as np
        from batchgenerators.dataloading.data_loader import SlimDataLoaderBase
        from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter
        from batchgenerators.dataloading.nondet_multi_threaded_augmenter import (
            NonDetMultiThreadedAugmenter,
        )
        from batchgenerators.dataloading.single_threaded_augmenter import SingleThreadedAugmenter
        from batchgenerators.transforms.noise_transforms import GaussianBlurTransform

        class Cases(SlimDataLoaderBase):
            def generate_train_batch(self):
                return {"data": np.random.rand(2, 1, 64, 64, 64)}

        blur = GaussianBlurTransform((4, 5))
        loaders = [
            MultiThreadedAugmenter(Cases(None, 2), blur, 2, seeds=[1, 1]),
            NonDetMultiThreadedAugmenter(Cases(None, 2), blur, 1),
            SingleThreadedAugmenter(Cases(None, 2), blur),
        ]
        for epoch in range(2):
            for loader in loaders:
                for _ in range(6):
                    next(loader)
        loaders[0]._finish(), loaders[1]._finish()
    """
    trial = trial_of(tmp_path, source)
    assert len(drawn(trial)) == 3
    for loader in trial.loaders:
        assert [(e.batches, e.samples) for e in loader.epochs] == [(6, 12)] * 2
        assert loader.dataset == "Cases" and loader.fetched.calls >= 12
        assert loader.profile[0].path == ["GaussianBlurTransform.__call__"]
    same = [one.states[:2] for one in trial.loaders[0].draws if one.generator == "numpy.random"]
    assert len(same) == 2 and same[0] == same[1]
    assert not any(process.signal for process in trial.processes)
