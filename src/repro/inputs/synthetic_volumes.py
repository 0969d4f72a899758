"""Seeded phantoms with the shapes and types of real scans. They stand in for load, not anatomy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from numpy.typing import NDArray

from repro.inputs.store import generated

COLIN27_SHAPE = (181, 217, 181)
LITS_VOLUMES = 131
# Slices per volume in the LiTS training set: minimum, deciles, maximum.
_LITS_DECILES = (74, 113, 147, 217, 266, 432, 541, 647, 751, 836, 987)


def lits_depths(count: int) -> list[int]:
    """`count` depths spread as LiTS's are, in a fixed shuffled order."""
    quantiles = (np.arange(count) + 0.5) / count
    depths = np.interp(quantiles, np.linspace(0, 1, len(_LITS_DECILES)), _LITS_DECILES)
    return [round(depth) for depth in np.random.default_rng(0).permutation(depths)]


def _ellipsoid(
    shape: Sequence[int], centre: Sequence[float], radii: Sequence[float]
) -> NDArray[np.bool_]:
    """A mask in Fortran order, as NIfTI stores it. The volume spans -1 to 1 on each axis."""
    x, y, z = (
        ((np.linspace(-1, 1, n, dtype=np.float32) - c) / r) ** 2
        for n, c, r in zip(shape, centre, radii, strict=True)
    )
    return np.transpose((y[:, None] + x)[None] < (1 - z)[:, None, None])


def _abdomen_labels(shape: Sequence[int], seed: int) -> NDArray[np.uint8]:
    centre = np.array([0.25, 0.05, 0.1]) + np.random.default_rng(seed).uniform(-0.08, 0.08, 3)
    labels = _ellipsoid(shape, centre.tolist(), (0.36, 0.36, 0.4)).view(np.uint8)
    labels[_ellipsoid(shape, (centre + 0.08).tolist(), (0.1, 0.1, 0.12))] = 2
    return labels


def _abdomen(shape: Sequence[int], seed: int) -> NDArray[np.int16]:
    """Hounsfield units: air, fat, soft tissue, spine, liver and tumour, under scanner noise."""
    image = np.full(shape, -1000, np.int16, order="F")
    image[_ellipsoid(shape, (0, 0, 0), (0.88, 0.68, 4))] = -100
    image[_ellipsoid(shape, (0, 0, 0), (0.78, 0.58, 4))] = 40
    image[_ellipsoid(shape, (0, -0.4, 0), (0.11, 0.11, 4))] = 600
    labels = _abdomen_labels(shape, seed)
    image[labels == 1], image[labels == 2] = 110, 60
    rng = np.random.default_rng(seed)
    for plane in image.T:
        plane += (15 * rng.standard_normal(plane.shape, np.float32)).astype(np.int16)
    return image


def _save(array: NDArray[Any], dtype: str, spacing: Sequence[float], path: Path) -> None:
    if np.dtype(dtype).kind != "f" and np.iinfo(dtype).min > array.min():
        scale = min(1.0, np.iinfo(dtype).max / float(np.ptp(array)))
        array = (array - array.min()) * np.float32(scale)
    voxels = array.astype(dtype, copy=False)
    nib.save(nib.Nifti1Image(voxels, np.diag([*spacing, 1.0]), dtype=voxels.dtype), path)


def _join(values: Sequence[float]) -> str:
    return "x".join(f"{value:g}" for value in values)


def ct_pair(
    shape: Sequence[int],
    seed: int = 0,
    *,
    image_dtype: str = "int16",
    label_dtype: str = "uint8",
    spacing: Sequence[float] = (0.77, 0.77, 1.0),
    suffix: str = ".nii.gz",
) -> dict[str, Path]:
    """An abdominal CT and its labels (background, liver, tumour), with LiTS's types by default."""
    name = f"ct/{_join(shape)}-{_join(spacing)}mm-{seed}"
    return {
        "image": generated(
            f"{name}-image-{image_dtype}{suffix}",
            lambda path: _save(_abdomen(shape, seed), image_dtype, spacing, path),
        ),
        "label": generated(
            f"{name}-label-{label_dtype}{suffix}",
            lambda path: _save(_abdomen_labels(shape, seed), label_dtype, spacing, path),
        ),
    }


def brain_subject(shape: Sequence[int] = COLIN27_SHAPE, seed: int = 0) -> dict[str, Path]:
    """A float32 `t1` and int16 `head` and `brain` masks, gzipped, as TorchIO ships Colin27."""

    def head() -> NDArray[Any]:
        return _ellipsoid(shape, (0, 0, -0.15), (0.96, 0.97, 1.08))

    def brain() -> NDArray[Any]:
        return _ellipsoid(shape, (0, 0, 0.1), (0.78, 0.82, 0.72))

    def t1() -> NDArray[Any]:
        noise = np.random.default_rng(seed).standard_normal(shape[::-1], np.float32).T
        tissue: NDArray[Any] = head() * (40 + 4 * noise) + brain() * np.float32(50)
        return tissue

    def file(key: str, make: Any, dtype: str) -> Path:
        name = f"brain/{_join(shape)}-{seed}-{key}.nii.gz"
        return generated(name, lambda path: _save(make(), dtype, (1, 1, 1), path))

    return {
        "t1": file("t1", t1, "float32"),
        "head": file("head", head, "int16"),
        "brain": file("brain", brain, "int16"),
    }
