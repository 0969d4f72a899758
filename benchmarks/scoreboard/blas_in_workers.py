"""BLAS pools sized for a larger host, as in a container. The twin allows one thread."""

import os
import sys
import time

import numpy as np
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader

MIXING = np.linalg.qr(np.random.rand(320, 320))[0]


class Whitened:
    def __len__(self):
        return 48

    def __getitem__(self, index):
        signals = np.full((320, 320), float(index))
        return (MIXING @ signals)[:8]


threadpool_limits(1 if "--fixed" in sys.argv else 2 * os.cpu_count(), "blas")
loader = DataLoader(Whitened(), batch_size=2, num_workers=os.cpu_count(), persistent_workers=True)
for _ in range(3):
    for _batch in loader:
        time.sleep(0.016)
