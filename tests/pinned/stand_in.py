"""Pretend that there is a GPU, so that the notebook's CUDA cells run on a CPU.

PyTorch's real loader and pinning thread run. The allocator below is written apart from the model in
`repro.estimate.pinned`, from the same reading of torch 2.13, and pins nothing: it can show that
the cells work, and nothing about CUDA.
"""

import os
import threading
import weakref
from collections import Counter
from functools import partial

import numpy as np
import torch

from repro.notebook import Pipeline

NAME = "a STAND-IN that is no GPU"


class HostAllocator:
    def __init__(self):
        megabytes = os.environ.get("PYTORCH_ALLOC_CONF", "").partition("max_cached_size_mb:")[2]
        self.largest_kept = int(megabytes) << 20 if megabytes else float("inf")
        self.spare, self.active, self.lock = Counter(), {}, threading.RLock()

    def empty(self, size):
        block = 2 ** int(np.ceil(np.log2(size))) if size <= self.largest_kept else size
        memory = np.empty(size, np.uint8)
        with self.lock:
            self.spare[block] = max(0, self.spare[block] - 1)
            self.active[memory.ctypes.data] = block
        weakref.finalize(memory, self.free, memory.ctypes.data)
        return torch.from_numpy(memory)

    def free(self, address):
        with self.lock:
            block = self.active.pop(address)
            self.spare[block] += block <= self.largest_kept

    def pin(self, tensor):
        return self.empty(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def stats(self):
        with self.lock:
            active = sum(self.active.values())
            spare = sum(block * count for block, count in self.spare.items())
        return {"allocated_bytes.current": active + spare, "active_bytes.current": active}


def install():
    host, pid, empty, to = HostAllocator(), os.getpid(), torch.empty, torch.Tensor.to

    def pinned_empty(*shape, pin_memory=False, **options):
        return host.empty(*shape) if pin_memory else empty(*shape, **options)

    def to_device(tensor, *args, **options):
        return tensor.clone() if args[:1] == ("cuda",) else to(tensor, *args, **options)

    torch.empty, torch.Tensor.to = pinned_empty, to_device
    torch.Tensor.pin_memory = lambda tensor: host.pin(tensor)
    torch.Tensor.is_pinned = lambda tensor: tensor.data_ptr() in host.active
    torch.cuda.is_available = torch.accelerator.is_available = lambda: True
    torch.cuda.is_initialized = lambda: os.getpid() == pid
    torch.cuda.get_device_name = lambda: NAME
    torch.cuda.host_memory_stats = host.stats
    torch.cuda.synchronize = torch.cuda.empty_cache = lambda: None
    torch.accelerator.current_accelerator = lambda: torch.device("cuda")
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: None
    torch.accelerator.empty_host_cache = host.spare.clear


def _build(build):
    install()
    return build()


def pipeline(build, **options):
    """A `Pipeline` whose clean process gets the stand-in too."""
    return Pipeline(partial(_build, build), **options)
