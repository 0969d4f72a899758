"""The GPUs' names and utilisation, read through NVML, which starts no CUDA context."""

from functools import cache
from typing import Any

import pynvml


@cache
def _devices() -> list[Any]:
    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def names() -> list[str]:
    return [pynvml.nvmlDeviceGetName(device) for device in _devices()]


def utilisation() -> float | None:
    """Percent busy of the busiest GPU, whoever is using it."""
    try:
        return max((pynvml.nvmlDeviceGetUtilizationRates(d).gpu for d in _devices()), default=None)
    except pynvml.NVMLError:  # A partitioned GPU reports none.
        return None
