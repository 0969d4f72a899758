"""A transform keeps a copy of each output in its persistent worker. The twin keeps the last few."""

import collections
import sys
import time

import numpy as np
from torch.utils.data import DataLoader


class Window:
    def __init__(self):
        self.history = collections.deque(maxlen=4 if "--fixed" in sys.argv else None)

    def __call__(self, image):
        self.history.append(image.clip(0.1, 0.9))
        return self.history[-1][::8, ::8].copy()


class Slices:
    def __init__(self):
        self.transform = Window()

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.transform(np.full((512, 512), index / 60, np.float32))


loader = DataLoader(Slices(), batch_size=2, num_workers=2, persistent_workers=True)
for _ in range(5):
    for _batch in loader:
        time.sleep(0.02)
