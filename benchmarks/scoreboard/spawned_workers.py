"""Spawned workers import torch again in each short epoch."""

import sys
import time

import torch

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(
        list(range(100)),
        batch_size=5,
        num_workers=1,
        multiprocessing_context="spawn",
        persistent_workers="--fixed" in sys.argv,
    )
    for _ in range(2):
        for _batch in loader:
            time.sleep(0.025)
