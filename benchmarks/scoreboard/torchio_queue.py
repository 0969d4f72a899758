"""TorchIO's Queue stops the trainer while it cuts patches. The twin uses PatchQueue."""

import sys
import time

import torch
import torchio as tio

subjects = tio.SubjectsDataset(
    [tio.Subject(mri=tio.ScalarImage(tensor=torch.rand(1, 128, 128, 128))) for _ in range(12)] * 2,
    transform=tio.ZNormalization(),
)
common = {"sampler": tio.UniformSampler(32), "samples_per_volume": 48, "num_workers": 1}
if "--fixed" in sys.argv:
    from repro.remedies import PatchQueue

    queue = PatchQueue(subjects, max_bytes=2**25, persistent_workers=True, **common)
else:
    queue = tio.Queue(subjects, max_length=288, **common)
loader = tio.SubjectsLoader(queue, batch_size=8)
for _ in range(2):
    for _batch in loader:
        time.sleep(0.025)
