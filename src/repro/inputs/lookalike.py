"""Describe volumes without naming them, and make synthetic ones from such a description.

A description is a comma-separated list of `SHAPE:IMAGE_TYPE:LABEL_TYPE:SPACING:FORMAT:COUNT`, such
as `122x101x112:int32:uint8:3x3x3:nii.gz:1`. The label type is `none` where there are no labels.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

from repro.errors import InputError
from repro.inputs.store import generated
from repro.inputs.synthetic_volumes import ct_pair
from repro.inputs.volumes import read_header

_TYPE = r"u?int(?:8|16|32|64)|float(?:32|64)"
_ENTRY = re.compile(
    rf"([1-9]\d*(?:x[1-9]\d*){{2,3}}):({_TYPE}):({_TYPE}|none)"
    r":(\d+\.?\d*(?:x\d+\.?\d*){2}):(nii|nii\.gz):([1-9]\d*)"
)


def describe(items: Iterable[dict[str, Path]]) -> str:
    def entry(item: dict[str, Path]) -> str:
        image = read_header(item["image"])
        label = read_header(item["label"]).dtype if "label" in item else "none"
        spacing = "x".join(f"{mm:.3g}" for mm in image.spacing)
        kind = "nii.gz" if item["image"].suffix.lower() == ".gz" else "nii"
        return f"{'x'.join(map(str, image.shape))}:{image.dtype}:{label}:{spacing}:{kind}"

    return ",".join(f"{text}:{count}" for text, count in Counter(map(entry, items)).items())


def _repeat_channels(source: Path, channels: int, path: Path) -> None:
    image = nib.Nifti1Image.from_filename(source)
    voxels = np.repeat(np.asanyarray(image.dataobj)[..., None], channels, axis=3)
    nib.save(nib.Nifti1Image(voxels, image.affine, image.header), path)


def make_like(description: str) -> list[dict[str, Path]]:
    items: list[dict[str, Path]] = []
    for entry in description.split(","):
        match = _ENTRY.fullmatch(entry.strip())
        if not match:
            raise InputError(f"like: {entry!r} is not of the form 96x96x64:int16:uint8:1x1x2:nii:4")
        sides, image_dtype, label_dtype, spacing, kind, count = match.groups()
        shape = [int(side) for side in sides.split("x")]
        for _ in range(int(count)):
            item = ct_pair(
                shape[:3],
                seed=len(items),
                image_dtype=image_dtype,
                label_dtype="uint8" if label_dtype == "none" else label_dtype,
                spacing=[float(mm) for mm in spacing.split("x")],
                suffix=f".{kind}",
            )
            for channels in shape[3:]:
                write = partial(_repeat_channels, item["image"], channels)
                item["image"] = generated(f"ct/{channels}-of-{item['image'].name}", write)
            if label_dtype == "none":
                del item["label"]
            items.append(item)
    return items


def summary(items: Sequence[dict[str, Path]]) -> str:
    """In words: the number of volumes, and the shapes and types of each item's first file."""
    headers = [read_header(path) for path in {next(iter(item.values())) for item in items}]
    ends = dict.fromkeys(pick(headers, key=lambda h: h.voxels).shape for pick in (min, max))
    shapes = " to ".join("×".join(map(str, shape)) for shape in ends)
    types = " or ".join(sorted({header.dtype for header in headers}))
    labelled = ", with labels" if len(items[0]) > 1 else ""
    return f"{len(headers)} volume{'s' * (len(headers) > 1)} of {shapes} {types}{labelled}"
