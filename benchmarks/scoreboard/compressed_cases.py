"""Each case is inflated from a compressed .npz in every epoch. The twin keeps them in memory."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch


class Cases(torch.utils.data.Dataset):
    def __init__(self, files, preload):
        self.files = files
        self.kept = {file: np.load(file)["ct"] for file in set(files)} if preload else {}

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        volume = self.kept[file] if self.kept else np.load(file)["ct"]
        return torch.from_numpy(volume)


with tempfile.TemporaryDirectory() as folder:
    files = [Path(folder, f"{number}.npz") for number in range(3)]
    for file in files:
        np.savez_compressed(file, ct=np.random.randint(0, 900, (64, 128, 128), dtype=np.int16))
    loader = torch.utils.data.DataLoader(Cases(files * 20, "--fixed" in sys.argv), shuffle=True)
    for _ in range(3):
        for _volume in loader:
            time.sleep(0.006)
