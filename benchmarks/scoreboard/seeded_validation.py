"""Training draws afresh, and validation takes the same random crops each time, on purpose."""

import time

import numpy as np
import torch
from torch.utils.data import DataLoader


class Crops:
    def __init__(self, count):
        self.signals = torch.rand(count, 256)

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        start = np.random.randint(192)
        return self.signals[index, start : start + 64]


train = DataLoader(Crops(96), batch_size=4, shuffle=True, num_workers=2)
validation = DataLoader(Crops(32), 4, num_workers=2, worker_init_fn=np.random.seed)
model = torch.nn.Linear(64, 1)
for _ in range(3):
    for batch in train:
        model(batch).mean().backward()
        time.sleep(0.03)
    with torch.no_grad():
        for batch in validation:
            model(batch)
            time.sleep(0.02)
