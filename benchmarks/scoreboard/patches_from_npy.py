"""A 128 MiB volume is read whole for each 32³ patch. The twin maps the file."""

import random
import sys
import tempfile
import time

import numpy as np
from torch.utils.data import DataLoader

MODE = "r" if "--fixed" in sys.argv else None


class Patches:
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 168

    def __getitem__(self, index):
        volume = np.load(self.path, mmap_mode=MODE)
        z, y, x = (random.randrange(side - 32) for side in volume.shape)
        return {"patch": np.array(volume[z : z + 32, y : y + 32, x : x + 32])}


with tempfile.NamedTemporaryFile(suffix=".npy") as file:
    np.save(file.name, np.ones((512, 256, 256), np.float32))
    loader = DataLoader(Patches(file.name), batch_size=12, num_workers=2, persistent_workers=True)
    for _ in range(3):
        for _batch in loader:
            time.sleep(0.03)
