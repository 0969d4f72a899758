"""worker_init_fn seeds NumPy by the worker's number alone, so every epoch draws the same."""

import sys
import time

import numpy as np
import torch
from torch.utils.data import DataLoader


class Shifted:
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return np.roll(np.arange(100.0) * index, np.random.randint(100))


def seed_worker(worker_id):
    np.random.seed(torch.initial_seed() % 2**32 if "--fixed" in sys.argv else 42 + worker_id)


loader = DataLoader(Shifted(), 4, shuffle=True, num_workers=2, worker_init_fn=seed_worker)
for _ in range(3):
    for _batch in loader:
        time.sleep(0.06)
