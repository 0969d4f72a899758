"""Cached volumes cost nothing to make, and 48 MiB a batch to move. The twin has no workers."""

import sys
import time

import torch
from torch.utils.data import DataLoader

volumes = [torch.rand(3, 160, 160, 160)] * 24
if "--fixed" in sys.argv:
    loader = DataLoader(volumes, batch_size=None)
else:
    loader = DataLoader(volumes, num_workers=2, persistent_workers=True)
for _ in range(3):
    for _volume in loader:
        time.sleep(0.005)
