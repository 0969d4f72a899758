"""Three of 150 point clouds are a hundred times the size of the rest. The twin thins them."""

import sys
import time

import numpy as np
from torch.utils.data import DataLoader, Dataset


class Clouds(Dataset):
    def __init__(self):
        self.points = [2_000] * 150
        if "--fixed" not in sys.argv:
            for index in (17, 71, 118):
                self.points[index] = 2_000_000

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        cloud = np.random.default_rng(index).random((self.points[index], 3))
        return cloud[np.argsort(cloud[:, 0], kind="stable")[:1024]]


loader = DataLoader(Clouds(), batch_size=2, shuffle=True, num_workers=2, persistent_workers=True)
for _ in range(3):
    for _batch in loader:
        time.sleep(0.008)
