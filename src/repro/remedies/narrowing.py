"""The smallest type that holds an array exactly. Cache estimates use it without MONAI."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 18


def _pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The array in runs short enough to convert without a whole second copy."""
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def narrowest(array: NDArray[Any]) -> np.dtype[Any]:
    """The smallest type that gives every bit back. MONAI loads even labels as float32."""
    for candidate in map(np.dtype, ("u1", "i2", "u2", "i4")):
        if array.dtype.kind in "fiu" and candidate.itemsize < array.itemsize:
            with np.errstate(invalid="ignore"):
                if all(
                    piece.astype(candidate).astype(array.dtype).tobytes() == piece.tobytes()
                    for piece in _pieces(array)
                ):
                    return candidate
    return array.dtype
