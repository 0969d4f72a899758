"""Forked workers read a long list of dictionaries. The twin holds it in one NumPy array."""

import sys
import time

import numpy as np
import torch


class Boxes(torch.utils.data.Dataset):
    def __init__(self, images=240, boxes=6000):
        self.images, self.boxes = images, boxes
        if "--fixed" in sys.argv:
            self.rows = np.ones(images * boxes, dtype=[("area", "f8"), ("name", "S40")])
        else:
            self.rows = [{"area": n * 0.5, "name": f"{n:040}"} for n in range(images * boxes)]

    def __len__(self):
        return self.images

    def __getitem__(self, index):
        rows = self.rows[index * self.boxes : (index + 1) * self.boxes]
        if isinstance(rows, np.ndarray):
            return rows["area"].max()
        return max(row["area"] for row in rows if row["name"])


loader = torch.utils.data.DataLoader(Boxes(), batch_size=4, shuffle=True, num_workers=2)
for _ in range(2):
    for _batch in loader:
        time.sleep(0.03)
