"""MONAI's Dataset decodes .nii.gz files in every epoch. The twin uses CacheDataset."""

import sys
import tempfile
import time

import nibabel as nib
import numpy as np
from monai.data import CacheDataset, DataLoader, Dataset
from monai.transforms import Compose, LoadImaged, ToTensord

with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/spleen.nii.gz"
    nib.save(nib.Nifti1Image(np.random.rand(96, 96, 96), np.eye(4)), path)
    transform = Compose([LoadImaged("image"), ToTensord("image", track_meta=False)])
    items = [{"image": path}] * 16
    if "--fixed" in sys.argv:
        dataset = CacheDataset(items, transform, progress=False)
    else:
        dataset = Dataset(items, transform)
    loader = DataLoader(dataset, shuffle=True)
    for _ in range(3):
        for _batch in loader:
            time.sleep(0.02)
