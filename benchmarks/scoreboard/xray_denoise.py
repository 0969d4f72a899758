"""2-D radiographs through a home-made Compose. The median filter takes most of a sample's time."""

import sys
import time

import numpy as np
import torch
from scipy import ndimage
from torch.utils.data import DataLoader, Dataset


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, image):
        for transform in self.transforms:
            image = transform(image)
        return image


class Despeckle:
    def __call__(self, image):
        if "--fixed" in sys.argv:
            return ndimage.uniform_filter(image, 5)
        return ndimage.median_filter(image, 5)


class RandomMirror:
    def __call__(self, image):
        return image[:, ::-1].copy() if torch.rand(()) < 0.5 else image


def standardise(image):
    return (image - image.mean()) / image.std()


class Radiographs(Dataset):
    def __init__(self, transform):
        self.images = np.random.default_rng(0).random((96, 192, 192), dtype=np.float32)
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), index % 2


dataset = Radiographs(Compose([RandomMirror(), Despeckle(), standardise]))
loader = DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2, persistent_workers=True)
for _ in range(3):
    for _images, _labels in loader:
        time.sleep(0.018)
