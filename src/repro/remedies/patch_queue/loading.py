"""Make TorchIO's `Image.load` cheaper inside the queue's own workers, with the same result.

Files hold voxels in Fortran order. `load` turns them to C order by `torch.cat` of one tensor, which
misses the cache at every voxel and takes about as long as inflating the file.
"""

import functools
from typing import Any

import torch
import torchio as tio

_torch_cat = torch.cat


def speed_up_loading(_worker_id: int) -> None:
    """A `worker_init_fn`, since it changes TorchIO for the whole process."""
    load = tio.Image.load

    @functools.wraps(load)
    def load_by_slabs(image: tio.Image) -> None:
        previous, torch.cat = torch.cat, cat
        try:
            load(image)
        finally:
            torch.cat = previous

    tio.Image.load = load_by_slabs  # type: ignore[assignment]


def cat(tensors: Any, *args: Any, **options: Any) -> torch.Tensor:
    """`torch.cat`, which transposes a lone volume one cache-sized slab at a time."""
    if args or options or len(tensors) != 1 or not _is_transposed_volume(tensors[0]):
        return _torch_cat(tensors, *args, **options)
    result = torch.empty(tensors[0].shape, dtype=tensors[0].dtype)
    source, target = tensors[0].numpy(), result.numpy()
    for channel in range(source.shape[0]):
        for j in range(source.shape[2]):
            target[channel, :, j] = source[channel, :, j].copy("K")
    return result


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
