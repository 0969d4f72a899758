"""Pickle an object without its large arrays, and put it together again around their bytes."""

import io
import pickle
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Below this size an array costs less inside the pickle than a buffer's bookkeeping does.
LARGE_BYTES = 32 * 1024


class Part(NamedTuple):
    """A large array, and for a tensor the strides that it will have on arrival."""

    array: torch.Tensor | NDArray[Any]
    strides: tuple[int, ...] = ()

    def write(self, target: Bytes) -> None:
        array = self.array
        if isinstance(array, np.ndarray):
            np.copyto(_array(target, array.dtype, array.shape, _order(array)), array)
        else:
            _tensor(target, array.dtype, array.shape, self.strides).copy_(array)


def split(item: object, *, stored: bool = False) -> tuple[bytes, list[Part]]:
    """Return the pickle of `item`, and the large arrays that were left out of it.

    What is `stored` may be joined after this process has ended, so it holds no handle to it.
    """
    file = io.BytesIO()
    pickler = _Splitter(file, stored)
    pickler.dump(item)
    return file.getvalue(), pickler.parts


def join(skeleton: bytes, parts: Sequence[Bytes]) -> Any:
    """Undo `split`. The arrays in the result are views of `parts`."""
    joiner = _Joiner(io.BytesIO(skeleton))
    joiner.parts = parts
    return joiner.load()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether values, type and strides are all that there is to this tensor."""
    return (
        tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


class _Reference(int):
    """Stands for a part in the pickle. `_Joiner` resolves it."""

    def __reduce__(self) -> Any:
        return _Reference, (int(self),)


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO, stored: bool) -> None:
        if not stored:
            self.dispatch_table = ForkingPickler(file).dispatch_table
        super().__init__(file, protocol=4)
        self.parts: list[Part] = []

    def reducer_override(self, item: Any) -> Any:
        if type(item) is np.ndarray and item.nbytes >= LARGE_BYTES and not item.dtype.hasobject:
            return _array, (self._leave_out(Part(item)), item.dtype, item.shape, _order(item))
        if not isinstance(item, torch.Tensor):
            return NotImplemented
        # A MetaTensor would copy its metadata at every step below.
        with torch._C.DisableTorchFunctionSubclass():
            if not is_plain(item):
                return NotImplemented
            if type(item) is not torch.Tensor:
                return _subclass, (item.as_subclass(torch.Tensor), type(item), vars(item))
        return self._reduce_tensor(item)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        # A view sends its own elements only, where torch would send all that it is a view of.
        dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
        part = Part(tensor, dense.stride())
        data: _Reference | bytearray
        if tensor.nbytes >= LARGE_BYTES:
            data = self._leave_out(part)
        else:
            data = bytearray(tensor.nbytes)
            part.write(data)  # type: ignore[arg-type]
        return _tensor, (data, tensor.dtype, tuple(tensor.shape), part.strides)

    def _leave_out(self, part: Part) -> _Reference:
        self.parts.append(part)
        return _Reference(len(self.parts) - 1)


class _Joiner(pickle.Unpickler):
    parts: Sequence[Bytes]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "_Reference"):
            return self.parts.__getitem__
        return super().find_class(module, name)


def _order(array: NDArray[Any]) -> Any:
    return "F" if array.flags.fnc else "C"


def _array(data: Bytes, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, data, order=order)


def _tensor(
    data: Bytes, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    if not len(data):
        return torch.empty(shape, dtype=dtype)
    # Detached, so that it is a tensor of its own and not a view of the flat one.
    return torch.frombuffer(data, dtype=dtype).as_strided(shape, strides).detach()


def _subclass(tensor: torch.Tensor, kind: type[torch.Tensor], state: dict[str, Any]) -> Any:
    result = torch.Tensor._make_subclass(kind, tensor)
    vars(result).update(state)
    return result
