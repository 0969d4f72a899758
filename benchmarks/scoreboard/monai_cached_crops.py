"""CacheDataset copies a whole cached volume for each crop. The twin sets copy_cache=False."""

import sys
import time

import torch
from monai import data, transforms

volumes = [{"ct": torch.rand(1, 256, 256, 256)} for _ in range(2)]
pipeline = transforms.Compose(
    [transforms.EnsureTyped("ct"), transforms.RandSpatialCropd("ct", 32, random_size=False)]
)
dataset = data.CacheDataset(volumes, pipeline, copy_cache="--fixed" not in sys.argv, progress=False)
loader = data.DataLoader(dataset, sampler=[0, 1] * 12, batch_size=2)
for _ in range(3):
    for _batch in loader:
        time.sleep(0.04)
