"""GridPatch's options, checked before any file is opened."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict

import numpy as np

# GridPatch takes both NumPy's and PyTorch's names.
PAD_MODES = {
    "constant": "constant",
    "edge": "edge",
    "replicate": "edge",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "wrap": "wrap",
    "circular": "wrap",
}

PatchSize = int | Sequence[int | None]


class Keywords(TypedDict, total=False):
    level: int
    offset: int | Sequence[int] | None
    num_patches: int | None
    overlap: float | Sequence[float]
    sort_fn: str | None
    threshold: float | None
    pad_mode: str | None
    constant_values: float
    threads: int | None


@dataclass(frozen=True)
class Options:
    patch_size: tuple[Any, Any]
    level: int
    offset: tuple[int, int]
    num_patches: int | None
    overlap: tuple[float, float]
    sort_fn: str | None
    threshold: float | None
    pad_mode: str | None
    constant_values: float
    threads: int | None


def checked(
    patch_size: PatchSize,
    *,
    level: int = 0,
    offset: int | Sequence[int] | None = None,
    num_patches: int | None = None,
    overlap: float | Sequence[float] = 0.0,
    sort_fn: str | None = None,
    threshold: float | None = None,
    pad_mode: str | None = None,
    constant_values: float = 0,
    threads: int | None = None,
) -> Options:
    size = _pair("patch_size", patch_size)
    if not all(side is None or _is_count(side) for side in size):
        raise ValueError(f"patch_size={patch_size!r}: give whole numbers of pixels, 0 or more")
    start = _pair("offset", 0 if offset is None else offset)
    if not all(isinstance(first, Integral) for first in start):
        raise ValueError(f"offset={offset!r}: give whole numbers of pixels")
    # GridPatch wants three overlaps, and ignores the first, which is the channels'.
    shares = _pair("overlap", np.asarray(overlap)[1:] if np.size(overlap) == 3 else overlap)
    if not all(isinstance(share, Real) and float(share) < 1 for share in shares):
        raise ValueError(f"overlap={overlap!r}: give a fraction of the patch, below 1")
    for name, count in (("num_patches", num_patches), ("threads", threads)):
        if count is not None and not _is_count(count):
            raise ValueError(f"{name}={count!r}: give a positive whole number, or None")
    order = str(sort_fn).lower() if sort_fn else None
    if order not in (None, "min", "max"):
        raise ValueError(f"sort_fn={sort_fn!r}: choose 'min', 'max' or None")
    if threshold is not None and not (isinstance(threshold, Real) and threshold == threshold):
        raise ValueError(f"threshold={threshold!r}: give a patch's sum over pixels and channels")
    if pad_mode and pad_mode not in PAD_MODES:
        raise ValueError(f"pad_mode={pad_mode!r}: choose None or one of {', '.join(PAD_MODES)}")
    if not isinstance(constant_values, Real):
        raise ValueError(f"constant_values={constant_values!r}: give one number")
    return Options(
        patch_size=size,
        level=level,
        offset=start,
        num_patches=num_patches or None,
        overlap=shares,
        sort_fn=order if num_patches else None,
        threshold=threshold,
        pad_mode=PAD_MODES[pad_mode] if pad_mode else None,
        constant_values=constant_values,
        threads=threads,
    )


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if np.ndim(value) == 0:
        return value, value
    if np.shape(value) != (2,):
        raise ValueError(f"{name}={value!r}: give one number, or two for rows and columns")
    first, second = np.asarray(value).tolist()
    return first, second
