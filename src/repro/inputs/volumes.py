"""A user's own volumes: found, checked and paired with their labels."""

import gzip
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from repro.errors import InputError
from repro.inputs.files import find_files

NIFTI = (".nii.gz", ".nii")
SUFFIXES = (*NIFTI, ".nrrd", ".nhdr", ".mha", ".mhd")
# Words that say what a file is, rather than whose.
_ROLE = re.compile(r"images?(tr|ts)?|img|vol(ume)?|labels?(tr|ts)?|seg(mentation)?|mask|gt|ct|mri?")


@dataclass(frozen=True)
class Header:
    """What a volume's header says. Axes past the third are channels."""

    shape: tuple[int, ...]
    dtype: str
    spacing: tuple[float, ...]

    @property
    def voxels(self) -> int:
        return math.prod(self.shape)


def is_dicom_series(folder: Path) -> bool:
    def is_dicom(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"

    return any(is_dicom(path) for path in folder.iterdir() if path.is_file())


def _nifti_header(path: Path) -> Header:
    header: Any = nib.load(path).header
    spacing = tuple(float(zoom) for zoom in header.get_zooms()[:3])
    return Header(header.get_data_shape(), header.get_data_dtype().name, spacing)


def _itk_header(path: Path) -> Header:
    import SimpleITK as sitk

    image: sitk.Image | sitk.ImageFileReader
    if path.is_dir():
        slices = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path))
        image = sitk.ReadImage(slices)
    else:
        image = sitk.ImageFileReader()
        image.SetFileName(str(path))
        image.ReadImageInformation()
    dtype = sitk.GetArrayViewFromImage(sitk.Image([1, 1], image.GetPixelID())).dtype.name
    return Header(image.GetSize(), dtype, image.GetSpacing()[:3])


def read_header(path: Path) -> Header:
    try:
        return _nifti_header(path) if path.name.lower().endswith(NIFTI) else _itk_header(path)
    except Exception as error:  # Each reader has its own.
        raise InputError(f"{path} is not a readable volume: {error}") from error


def check_whole(path: Path) -> None:
    """Refuse a NIfTI file that was cut short, which its header alone does not show."""
    name = path.name.lower()
    if not name.endswith(NIFTI):
        return
    voxels = nib.load(path).dataobj  # type: ignore[attr-defined]
    needed = voxels.offset + math.prod(voxels.shape) * voxels.dtype.itemsize
    if name.endswith(".nii"):
        whole = path.stat().st_size >= needed
    else:
        with path.open("rb") as file:
            file.seek(-4, 2)
            whole = int.from_bytes(file.read(), "little") == needed % 2**32
        if not whole:  # The trailer covers only the last member, so count.
            try:
                with gzip.open(path) as stream:
                    whole = stream.seek(0, 2) >= needed
            except (EOFError, OSError):
                whole = False
    if not whole:
        raise InputError(f"{path} is cut short: its header promises {needed:,} bytes")


def _subject_key(path: Path) -> tuple[str, ...]:
    """The part of a name that an image shares with its label."""
    stem = re.sub(r"(_0000)?(\.nii\.gz|\.\w+)$", "", path.name.lower())
    words = re.findall(r"[0-9]+|[^\W\d_]+", stem)
    key = tuple(word.lstrip("0") or "0" for word in words if not _ROLE.fullmatch(word))
    return key or (path.parent.name,)


def _pair(images: list[Path], labels: list[Path]) -> list[Path]:
    """The labels, in the order of their images."""
    if len(images) != len(labels):
        raise InputError(
            f"{len(images)} images but {len(labels)} labels. Give one label for each image: "
            "a glob such as 'imagesTr/*_0000.nii.gz' picks one channel"
        )
    if len(images) == 1:
        return labels
    for key in (_subject_key, lambda path: path.parent):
        by_key = {key(label): label for label in labels}
        if len(by_key) == len(labels) and by_key.keys() == {key(image) for image in images}:
            return [by_key[key(image)] for image in images]
    keys = [_subject_key(label) for label in labels]
    lone = next((image for image in images if keys.count(_subject_key(image)) != 1), images[0])
    raise InputError(
        f"images and labels don't pair up: no single label shares a name or folder with {lone}"
    )


def find_volumes(images: str, labels: str = "") -> list[dict[str, Path]]:
    """Checked items, each with an `image`, and with a `label` if labels are given."""
    if not images:
        raise InputError("labels were given without images")
    found = {"image": find_files(images, SUFFIXES, "images", is_dicom_series)}
    if labels:
        label_files = find_files(labels, SUFFIXES, "labels", is_dicom_series)
        found["label"] = _pair(found["image"], label_files)
    items = [dict(zip(found, paths, strict=True)) for paths in zip(*found.values(), strict=True)]
    for item in items:
        image, *label = (read_header(path) for path in item.values())
        for path in item.values():
            check_whole(path)
        if len(image.shape) not in (3, 4):
            raise InputError(f"{item['image']} has shape {image.shape}: give a 3-D or 4-D volume")
        if label and (
            label[0].shape[:3] != image.shape[:3]
            or not np.allclose(label[0].spacing, image.spacing, rtol=1e-2)
        ):
            raise InputError(
                f"images and labels don't pair up: {item['image']} has shape {image.shape} and "
                f"spacing {image.spacing}, but {item['label']} has {label[0].shape} and "
                f"{label[0].spacing}"
            )
    return items
