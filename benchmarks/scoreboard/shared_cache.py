"""Forked workers read all of a 1 GiB array, which stays shared although each one's RSS is large."""

import time

import numpy as np
from torch.utils.data import DataLoader


class Cached:
    volumes = np.ones((128, 128, 128, 128), np.float32)

    def __len__(self):
        return len(self.volumes)

    def __getitem__(self, index):
        return self.volumes[index, ::4, ::4, ::4].copy()


loader = DataLoader(Cached(), batch_size=4, shuffle=True, num_workers=3)
for _ in range(3):
    for _batch in loader:
        time.sleep(0.03)
