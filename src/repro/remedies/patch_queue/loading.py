"""Make TorchIO's `Image.load` cheaper inside the queue's own workers, with the same result.

Its time goes to three things: inflating the file, turning the voxels from Fortran to C order by
`torch.cat`, which misses the cache at every voxel, and the first touch of four copies of them.
"""

import contextlib
import functools
import gzip
import math
from pathlib import Path
from typing import Any

import imagecodecs
import nibabel as nib
import numpy as np
import SimpleITK as sitk
import torch
import torchio as tio
from torchio.data.io import get_ras_affine_from_sitk, read_image

_torch_cat = torch.cat
# In this machine's byte order, and left as they are by ITK and TorchIO.
_PLAIN_TYPES = tuple(map(np.dtype, ("u1", "i1", "i2", "i4", "f4", "f8")))


def speed_up_loading() -> None:
    """For workers only, since it changes TorchIO for the whole process."""
    load = tio.Image.load

    @functools.wraps(load)
    def load_quickly(image: tio.Image) -> None:
        reader, previous = image.reader, torch.cat
        image.reader, torch.cat = read if reader is read_image else reader, cat
        try:
            load(image)
        finally:
            image.reader, torch.cat = reader, previous

    tio.Image.load = load_quickly  # type: ignore[assignment]


def read(path: str | Path) -> Any:
    """TorchIO's `read_image`, which also words the error for any file that has a fault."""
    if str(path).endswith(".nii.gz"):
        with contextlib.suppress(Exception):
            if (voxels := _inflate(path)) is not None:
                itk = sitk.ImageFileReader()
                itk.SetFileName(str(path))
                itk.ReadImageInformation()
                if (itk.GetSize(), itk.GetNumberOfComponents()) == (voxels.shape, 1):
                    return torch.from_numpy(voxels[None]), get_ras_affine_from_sitk(itk)
    return read_image(path)


def _inflate(path: str | Path) -> Any:
    """A gzipped NIfTI volume's voxels, through libdeflate, or None if ITK would change them."""
    with gzip.open(path) as file:
        header: Any = nib.Nifti1Header(file.read(348), check=False)
    shape, dtype, start = header.get_data_shape(), header.get_data_dtype(), header.get_data_offset()
    slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]])
    unscaled = slope in (0, 1) and not intercept
    plain = header["magic"] == b"n+1" and start >= 352 and len(shape) == 3 and dtype in _PLAIN_TYPES
    if not (plain and unscaled):
        return None
    packed: Any = np.fromfile(path, np.uint8)
    room: Any = np.empty(start + dtype.itemsize * math.prod(shape), np.uint8)
    whole = imagecodecs.gzip_decode(packed, out=room)
    voxels = np.ndarray(shape, dtype, whole, start, order="F")
    # ITK puts zero for a value that is not finite.
    finite = dtype.kind != "f" or np.isfinite([voxels.min(), voxels.max()]).all()
    return voxels if finite else None


def cat(tensors: Any, *args: Any, **options: Any) -> torch.Tensor:
    """`torch.cat`, which transposes a lone volume one cache-sized slab at a time."""
    if args or options or len(tensors) != 1 or not _is_transposed_volume(tensors[0]):
        return _torch_cat(tensors, *args, **options)
    source = tensors[0].numpy()
    target = np.empty(source.shape, source.dtype)
    for channel in range(source.shape[0]):
        for j in range(source.shape[2]):
            target[channel, :, j] = source[channel, :, j].copy("K")
    return torch.from_numpy(target)


def _is_transposed_volume(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.ndim == 4
        and tensor.shape[3] > 1
        and tensor.stride(1) == 1
        and tensor.is_cpu
        and tensor.dtype != torch.bfloat16
        and not tensor.requires_grad
    )
