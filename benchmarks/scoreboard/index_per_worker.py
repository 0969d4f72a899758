"""Every worker builds an index when it starts, and workers start again each epoch."""

import hashlib
import sys
import time

import torch
from torch.utils import data


def build_index(worker_id):
    keys = (hashlib.md5(str(number).encode()).digest() for number in range(400_000))
    data.get_worker_info().dataset.shards = sum(key[0] for key in keys)


loader = data.DataLoader(
    data.TensorDataset(torch.rand(160, 3, 16, 16)),
    batch_size=8,
    num_workers=2,
    worker_init_fn=build_index,
    persistent_workers="--fixed" in sys.argv,
)
for _ in range(4):
    for _batch in loader:
        time.sleep(0.02)
