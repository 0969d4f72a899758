"""The loader that `your_pipeline` examines when it is given none."""

from pathlib import Path

from monai.data import DataLoader, Dataset
from monai.transforms import Compose, LoadImaged, RandAffined, ScaleIntensityRanged

from repro.inputs.synthetic_volumes import ct_pair

SHAPE = (72, 72, 48)


def example_items(count: int) -> list[dict[str, Path]]:
    return [ct_pair(SHAPE, seed % 4) for seed in range(count)]


def example_loader(items: list[dict[str, Path]]) -> DataLoader:
    """A first MONAI pipeline, with the loader's defaults."""
    keys = ["image", "label"]
    transforms = [
        LoadImaged(keys, ensure_channel_first=True),
        ScaleIntensityRanged("image", a_min=-200, a_max=250, b_min=0, b_max=1, clip=True),
        RandAffined(keys, prob=1, rotate_range=[0.3] * 3, mode=("bilinear", "nearest")),
    ]
    return DataLoader(Dataset(items, Compose(transforms)), batch_size=2, shuffle=True)
