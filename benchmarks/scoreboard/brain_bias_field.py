"""TorchIO subjects in memory, without workers. RandomBiasField takes most of the time."""

import sys
import time

import torch
import torchio as tio

subjects = [tio.Subject(t1=tio.ScalarImage(tensor=torch.rand(1, 80, 80, 80))) for _ in range(12)]
augment = [tio.RandomFlip(), tio.RandomBiasField(order=3)]
if "--fixed" in sys.argv:
    augment.pop()
dataset = tio.SubjectsDataset(subjects * 2, transform=tio.Compose(augment, copy=False))
loader = tio.SubjectsLoader(dataset, batch_size=2, shuffle=True)
for _ in range(2):
    for _batch in loader:
        time.sleep(0.04)
