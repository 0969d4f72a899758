"""Advice to glibc and Linux that spares page faults. Where they are absent, none is given."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterable

from ..transport.parts import Bytes

# From Linux's mman.h and glibc's malloc.h.
FREE, WIPE_ON_FORK, KEEP_ON_FORK = 8, 18, 19
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_USERS_OWN_TUNING = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"}
# Advice splits the process's map, whose entries are limited, so smaller blocks go without.
_ADVISED_BYTES = 2**20
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def advise(blocks: Iterable[Bytes], advice: int) -> None:
    """Apply `madvise` to the pages that lie wholly inside each block."""
    for block in blocks:
        if _libc and block.nbytes >= _ADVISED_BYTES:
            skipped = -block.ctypes.data % mmap.PAGESIZE
            size = (block.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
            _libc.madvise(
                ctypes.c_void_p(block.ctypes.data + skipped), ctypes.c_size_t(size), advice
            )


def prepare_heap() -> None:
    """For a new worker, which then loads each subject into the memory of the last."""
    if not _libc:
        return
    # The free pages that it inherited would be copied, one at a time, as it wrote to them.
    _libc.malloc_trim(0)
    if _USERS_OWN_TUNING.isdisjoint(os.environ):
        # The first is where glibc's own threshold ends up once large blocks have been freed.
        _libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _libc.mallopt(_TRIM_THRESHOLD, 256 * 2**20)
