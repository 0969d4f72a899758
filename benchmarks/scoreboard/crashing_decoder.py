"""A native decoder reads a null pointer on one item. The twin leaves that item out."""

import ctypes
import resource
import sys
import time

import torch


class Frames(torch.utils.data.Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, index):
        if index == 100:
            ctypes.string_at(0)
        return torch.zeros(3, 32, 32)


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
order = [index for index in range(120) if index != 100 or "--fixed" not in sys.argv]
for _batch in torch.utils.data.DataLoader(Frames(), batch_size=2, sampler=order, num_workers=2):
    time.sleep(0.025)
