"""The machine that a run used, with no name of a host or a user."""

import os
import platform
import resource
import shutil
from pathlib import Path

import psutil

from repro.measure import gpu
from repro.measure.system import DEV_SHM, container_cores, container_memory, read
from repro.records import Environment

_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
    "NUMPY_MADVISE_HUGEPAGE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "MALLOC_ARENA_MAX",
)


def usable_cores() -> float:
    """Cores that this process may use, under its affinity and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (cores, container_cores())), default=1)


def _cpu() -> str:
    lines = read(Path("/proc/cpuinfo")).splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def environment() -> Environment:
    huge_pages = [
        read(Path("/sys/kernel/mm/transparent_hugepage", name)).partition("[")[2].partition("]")[0]
        for name in ("enabled", "defrag")
    ]
    limited = container_memory()
    return Environment(
        system=f"{platform.system()} {platform.release().partition('-')[0]} {platform.machine()}",
        python=platform.python_version(),
        cpu=_cpu(),
        cores=usable_cores(),
        memory_bytes=psutil.virtual_memory().total,
        container_memory_bytes=limited[0] if limited else None,
        container_cores=container_cores(),
        dev_shm_bytes=shutil.disk_usage(DEV_SHM).total if DEV_SHM.is_dir() else None,
        open_files_limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        huge_pages="enabled={}, defrag={}".format(*huge_pages) if all(huge_pages) else None,
        gpus=gpu.names(),
        variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
    )
