import collections
import pickle
import threading
import time

import monai
import numpy as np
import pytest
import torch
import torchio as tio
from monai import transforms as mt
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from repro.remedies import SharedBatchLoader
from repro.remedies.transport.parts import Part

from .support import Volumes, assert_same, shared_buffers, subject

Pair = collections.namedtuple("Pair", "image number")


def pairs():
    return [Pair(torch.full((100, 100), i), i) for i in range(7)]


class Stream(IterableDataset):
    def __iter__(self):
        for _ in range(3 + 4 * get_worker_info().id):
            yield torch.rand(100, 100)


class DrawsAsItGoes:
    def __iter__(self):
        return (int(torch.randint(12, ())) for _ in range(12))


class Doubling(DataLoader):
    def __iter__(self):
        return (batch["image"] * 2 for batch in super().__iter__())


class MixesWithLast:
    """Keeps the batch that it returned, and returns it once more."""

    last = None

    def __call__(self, samples):
        before, self.last = self.last, torch.stack([sample["image"] for sample in samples])
        return [self.last] if before is None else [self.last, before, self.last + before]


def monai_crops():
    images = [{"image": monai.data.MetaTensor(torch.full((1, 30, 30, 30), i))} for i in range(5)]
    crop = mt.RandSpatialCropSamplesd("image", 20, 2)
    return monai.data.Dataset(images, mt.Compose([crop, mt.RandGaussianNoised("image", 1)]))


def growing():
    return [{"image": torch.full((1, 90 + 37 * i % 60, 100), float(i))} for i in range(11)]


TWO = {"num_workers": 2, "batch_size": 2}
LOADERS = {
    "dicts": lambda: DataLoader(Volumes(11), shuffle=True, **TWO),
    "small": lambda: DataLoader(Volumes(side=2), batch_size=5, drop_last=True, num_workers=1),
    "persistent": lambda: DataLoader(Volumes(), shuffle=True, persistent_workers=True, **TWO),
    "named tuples": lambda: DataLoader(pairs(), **TWO),
    "unbatched": lambda: DataLoader(Volumes(5), batch_size=None, num_workers=2),
    "numpy": lambda: DataLoader(
        [np.full((99, 99), i) for i in range(5)], collate_fn=np.stack, **TWO
    ),
    "batch sampler": lambda: DataLoader(Volumes(), batch_sampler=[[3], [1, 2, 0]], num_workers=2),
    "lazy sampler": lambda: DataLoader(Volumes(), sampler=DrawsAsItGoes(), **TWO),
    "iterable": lambda: DataLoader(Stream(), **TWO),
    "no workers": lambda: DataLoader(pairs(), shuffle=True),
    "subclass": lambda: Doubling(Volumes(4), **TWO),
    "stateful collate": lambda: DataLoader(Volumes(24), collate_fn=MixesWithLast(), **TWO),
    "monai": lambda: monai.data.DataLoader(monai_crops(), shuffle=True, **TWO),
    "monai thread": lambda: monai.data.ThreadDataLoader(pairs(), repeats=2, **TWO),
    "monai thread workers": lambda: monai.data.ThreadDataLoader(
        pairs(), use_thread_workers=True, num_workers=2
    ),
    "varying": lambda: DataLoader(growing(), collate_fn=monai.data.pad_list_data_collate, **TWO),
    "torchio": lambda: tio.SubjectsLoader(
        tio.SubjectsDataset([subject(i) for i in range(5)], tio.RandomNoise()), **TWO
    ),
}


def two_epochs(loader):
    torch.manual_seed(0)
    # The trainer draws too, as dropout does.
    return [(batch, torch.rand(())) for _ in range(2) for batch in loader]


@pytest.mark.parametrize("name", LOADERS)
def test_same_batches_in_the_same_order(name):
    ours, theirs = two_epochs(SharedBatchLoader(LOADERS[name]())), two_epochs(LOADERS[name]())
    if name == "monai thread workers":  # They seed the trainer's own generator as they start.
        ours, theirs = ([batch for batch, _ in run] for run in (ours, theirs))
    assert len(theirs) >= 4
    assert_same(ours, theirs)


def test_real_scans_keep_their_metadata_and_can_be_inverted(samples):
    files = [{"image": samples / "volumes" / name} for name in ("sct/t2.nii.gz",) * 3]
    transform = mt.Compose(
        [mt.LoadImaged("image", ensure_channel_first=True), mt.Orientationd("image", "RAS")]
    )
    loader = monai.data.DataLoader(monai.data.Dataset(files, transform), **TWO)
    batches = list(SharedBatchLoader(loader))
    assert_same(batches, list(loader))
    restored = transform.inverse(monai.data.decollate_batch(batches[0])[0])["image"]
    assert torch.equal(restored[0], mt.LoadImage()(files[0]["image"]))


def test_buffers_are_reused_and_a_held_view_is_not():
    seen, views = set(), {}
    for batch in SharedBatchLoader(DataLoader(Volumes(120), **TWO)):
        seen |= set(shared_buffers())
        if (index := int(batch["index"][0])) % 50 == 0:
            views[index] = batch["image"][0, 3:].numpy()
    assert len(seen - set(shared_buffers())) <= 2 * 2 * 5
    assert len(views) == 3
    assert all((view == index).all() for index, view in views.items())


@pytest.mark.parametrize("name", ["named tuples", "monai", "torchio"])
def test_each_library_collates_straight_into_the_buffer(name, monkeypatch):
    write = Part.write

    def write_small(part, target):
        assert isinstance(target, bytearray), "a batch was copied"
        write(part, target)

    monkeypatch.setattr(Part, "write", write_small)
    loader = SharedBatchLoader(LOADERS[name]())
    assert len(list(loader)) == len(loader)


def test_batches_arrive_while_the_trainer_is_busy():
    before = len(shared_buffers())
    batches = iter(SharedBatchLoader(DataLoader(pairs(), **TWO)))
    deadline = time.monotonic() + 60
    while len(shared_buffers()) < before + 4:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(list(batches)) == 4


def test_a_distributed_sampler_keeps_its_epochs():
    sampler = DistributedSampler(Volumes(), num_replicas=2, rank=1)
    loader = SharedBatchLoader(DataLoader(Volumes(), sampler=sampler, **TWO))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        assert [int(i) for batch in loader for i in batch["index"]] == list(sampler)


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="the stand-in needs a newer torch")
def test_pytorchs_pinning_thread_receives_and_pins(monkeypatch):
    """With a stand-in for the accelerator, whose pinning is a plain copy."""
    threads = set()

    def pin(tensor, *_):
        threads.add(threading.current_thread())
        return tensor.clone()

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    before = shared_buffers()
    batches = list(SharedBatchLoader(DataLoader(pairs(), pin_memory=True, **TWO)))
    assert shared_buffers().keys() <= before.keys()
    assert len(threads - {threading.current_thread()}) == 1
    assert_same(batches, list(DataLoader(pairs(), **TWO)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("pin", [True, False])
def test_non_blocking_copies_to_a_gpu(pin):
    copies = []
    for batch in SharedBatchLoader(DataLoader(Volumes(40, 96), num_workers=2, pin_memory=pin)):
        assert batch["image"].is_pinned() == pin
        copies.append(batch["image"].cuda(non_blocking=True))
    assert all((copy == index).all() for index, copy in enumerate(copies))


def test_it_can_be_pickled_and_wrapped_again():
    loader = LOADERS["named tuples"]()
    again = pickle.loads(pickle.dumps(SharedBatchLoader(SharedBatchLoader(loader))))
    assert_same(list(again), list(loader))


def test_bad_arguments_are_named():
    class OwnIterator(DataLoader):
        def _get_iterator(self):
            return iter(())

    with pytest.raises(TypeError, match="not a Volumes"):
        SharedBatchLoader(Volumes())
    with pytest.raises(TypeError, match="Give num_workers to the loader"):
        SharedBatchLoader(DataLoader(Volumes()), num_workers=2)
    with pytest.raises(TypeError, match="OwnIterator runs its workers"):
        SharedBatchLoader(OwnIterator(Volumes()))
