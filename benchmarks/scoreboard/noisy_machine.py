"""A loader that keeps up, while other processes take every core in bursts."""

import os
import subprocess
import sys
import time

import numpy as np
from torch.utils.data import DataLoader

NEIGHBOUR = """
import random, time
stop = time.time() + 3.5
while time.time() < stop:
    until = time.time() + random.uniform(0.1, 0.5)
    while time.time() < until:
        pass
    time.sleep(random.uniform(0.1, 0.4))
"""


class Sorted:
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return np.sort(np.random.rand(200_000))[:64]


neighbours = [subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) for _ in range(os.cpu_count())]
loader = DataLoader(Sorted(), batch_size=4, shuffle=True, num_workers=2)
for _ in range(4):
    for _batch in loader:
        time.sleep(0.04)
for neighbour in neighbours:
    neighbour.wait()
