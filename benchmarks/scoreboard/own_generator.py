"""The data set's own generator is copied into every worker. The twin seeds each copy."""

import sys
import time

import numpy as np
import torch


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.signals = np.random.rand(64, 500)
        self.rng = np.random.default_rng(7)

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        return self.signals[index] + self.rng.normal(0, 0.1, 500)


def reseed(worker_id):
    worker = torch.utils.data.get_worker_info()
    worker.dataset.rng = np.random.default_rng(worker.seed)


init = reseed if "--fixed" in sys.argv else None
loader = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2, worker_init_fn=init)
for _ in range(2):
    for _batch in loader:
        time.sleep(0.05)
