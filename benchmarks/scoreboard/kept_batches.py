"""The loop keeps each batch, which lives in /dev/shm. The twin keeps only a number from it."""

import sys
import time

import torch
from torch.utils.data import DataLoader

torch.multiprocessing.set_sharing_strategy("file_system")
masks = [torch.zeros(1, 96, 96, 96)] * 30
loader = DataLoader(masks, num_workers=1, persistent_workers=True)
for_the_report = []
for _ in range(4):
    for mask in loader:
        for_the_report.append(mask.numel() if "--fixed" in sys.argv else mask)
        time.sleep(0.025)
