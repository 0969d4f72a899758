"""Each worker's BLAS starts a thread for every core. The twin allows it one."""

import os
import sys
import time

os.environ["OPENBLAS_NUM_THREADS"] = "1" if "--fixed" in sys.argv else str(os.cpu_count())

import numpy as np
from torch.utils.data import DataLoader

MIXING = np.linalg.qr(np.random.rand(160, 160))[0]


class Whitened:
    def __len__(self):
        return 48

    def __getitem__(self, index):
        signals = np.full((160, 160), float(index))
        for _ in range(12):
            signals = MIXING @ signals
        return signals[:8]


loader = DataLoader(Whitened(), batch_size=2, num_workers=os.cpu_count(), persistent_workers=True)
for _ in range(3):
    for _batch in loader:
        time.sleep(0.012)
