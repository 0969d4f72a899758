"""Persistent workers fill a cache during the first epoch, and memory then stays level."""

import functools
import time

import numpy as np
from torch.utils.data import DataLoader


@functools.cache
def volume(index):
    return np.full((96, 96, 96), index, np.float32)


class Volumes:
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return volume(index)[::4, ::4, ::4].copy()


loader = DataLoader(Volumes(), batch_size=2, num_workers=2, persistent_workers=True)
for _ in range(3):
    for _batch in loader:
        time.sleep(0.025)
