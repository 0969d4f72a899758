"""batchgenerators pickles 32 MiB arrays through a pipe. The twin sends bytes, at half the side."""

import sys
import time

import numpy as np
from batchgenerators.dataloading.data_loader import SlimDataLoaderBase
from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter


class Preloaded(SlimDataLoaderBase):
    def generate_train_batch(self):
        return {"data": self._data}


if "--fixed" in sys.argv:
    batch = np.ones((2, 1, 64, 64, 64), np.uint8)
else:
    batch = np.ones((2, 1, 128, 128, 128), np.float64)
augmenter = MultiThreadedAugmenter(Preloaded(batch, 2), None, num_processes=2)
for _ in range(60):
    next(augmenter)
    time.sleep(0.025)
augmenter._finish()
