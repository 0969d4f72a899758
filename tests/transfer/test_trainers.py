"""Both remedies under Lightning, alone and as two gloo ranks on loopback."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import torchio as tio
from torch.utils.data import DataLoader

from repro.remedies import SharedBatchLoader

from .support import Volumes, patch_queue, signature

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def shared_loader():
    return SharedBatchLoader(DataLoader(Volumes(), batch_size=2, shuffle=True, num_workers=2))


def queue_loader():
    return tio.SubjectsLoader(patch_queue(), batch_size=3)


class Recorder(lightning.LightningModule):
    def __init__(self, make=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.make = make
        self.seen = [[], []]

    def train_dataloader(self):
        return self.make()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def predict_step(self, batch):
        return batch["index"] if "index" in batch else torch.as_tensor(batch["number"])

    def training_step(self, batch):
        self.seen[self.current_epoch] += self.predict_step(batch).tolist()
        return self.weight * 2


@pytest.mark.parametrize(
    ("make", "expected"), [(shared_loader, list(range(12))), (queue_loader, list(range(6)) * 4)]
)
def test_fit_and_predict(make, expected, left_behind):
    model, trainer = Recorder(), lightning.Trainer(max_epochs=2, **QUIET)
    trainer.fit(model, make())
    assert sorted(model.seen[0]) == sorted(model.seen[1]) == sorted(expected)
    assert model.seen[0] != model.seen[1]
    assert sorted(torch.cat(trainer.predict(model, make())).tolist()) == sorted(expected)
    assert not left_behind()


def test_a_cut_short_epoch_leaves_nothing(left_behind):
    for make in (shared_loader, queue_loader):
        lightning.Trainer(max_epochs=2, limit_train_batches=1, **QUIET).fit(Recorder(make))
        assert not left_behind()


def run_rank(rank, folder):
    uneven = patch_queue(5, samples_per_volume=2)  # Built before there is a process group.
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    even = patch_queue()
    if rank == 0:
        next(iter(even))
    found = {
        "lengths": [len(even), len(uneven)],
        "even": [signature(even) for _ in range(3)],
        "uneven": signature(uneven),
    }
    for name, model, loader in [
        ("given", Recorder(), shared_loader()),
        ("from hook", Recorder(shared_loader), None),
        ("queue", Recorder(queue_loader), None),
    ]:
        lightning.Trainer(max_epochs=2, strategy="ddp", devices=2, **QUIET).fit(model, loader)
        found[name] = model.seen
    Path(folder, f"{rank}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as t; t.run_rank({rank}, r'{folder}')"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": str(rank)},
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_ranks_share_out_the_subjects_anew_each_epoch(ranks):
    deals = set()
    for epoch in range(3):
        first, second = (Counter(patch[0] for patch in rank["even"][epoch]) for rank in ranks)
        assert not first & second
        assert first + second == dict.fromkeys(range(6), 4)
        deals.add(frozenset(first))
    assert len(deals) > 1


def test_ranks_have_equal_lengths_when_subjects_do_not_divide(ranks):
    assert [rank["lengths"] for rank in ranks] == [[12, 5], [12, 5]]
    assert [len(rank["uneven"]) for rank in ranks] == [5, 5]
    together = Counter(patch[0] for rank in ranks for patch in rank["uneven"])
    assert together == dict.fromkeys(range(5), 2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("given", range(12)), ("from hook", range(12)), ("queue", list(range(6)) * 4)],
)
def test_lightning_gives_each_rank_its_own_half(ranks, name, expected):
    for first, second in zip(*(rank[name] for rank in ranks), strict=True):
        assert len(first) == len(second)
        assert sorted(first + second) == sorted(expected)
    assert ranks[0][name][0] != ranks[0][name][1]
