"""Samples as JSON and raw arrays, so that reading one back runs no code that the file chose."""

import mmap
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys

from ..narrowing import narrowest
from .tiles import Array, Box, Tiled, tiles

# Smaller arrays, such as a NIfTI header's fields, go in the compressed JSON.
_INLINE_BYTES = 512
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}


class EncodingError(ValueError):
    """The sample holds a value that only pickle could store."""


class Encoder:
    """`encode` turns a value into JSON that points into `table`; `chunks` gives the voxels."""

    def __init__(self) -> None:
        self.table: list[dict[str, Any]] = []
        self._numbers: dict[int, tuple[object, int]] = {}
        self._large: list[tuple[dict[str, Any], Array]] = []

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, bool, int, float):
            return value
        if kind is dict:
            if TraceKeys.CLASS_NAME in value and TraceKeys.ID in value:
                # A transform's address means nothing in another process, and blocks `inverse`.
                value = {**value, TraceKeys.ID: TraceKeys.NONE}
            return ["dict", *(self.encode(part) for pair in value.items() for part in pair)]
        if kind in _SEQUENCES.values():
            return [kind.__name__, *map(self.encode, value)]
        if kind in (np.ndarray, np.memmap, torch.Tensor, MetaTensor):
            return ["array", self._number(value)]
        if isinstance(value, np.generic):
            return ["scalar", self._number(np.asarray(value))]
        if isinstance(value, Enum):
            node = ["enum", kind.__module__, kind.__qualname__, value.name]
            if _member(*node[1:]) is value:
                return node
        if kind is slice:
            return ["slice", *map(self.encode, (value.start, value.stop, value.step))]
        if kind is bytes:
            return ["bytes", value.hex()]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if isinstance(value, torch.dtype | torch.device):
            return [f"torch.{kind.__name__}", str(value)]
        if isinstance(value, np.dtype) and value.fields is None:
            return ["numpy.dtype", value.str]
        if isinstance(value, type) and issubclass(value, np.number | np.bool_):
            return ["numpy.type", np.dtype(value).str]
        if kind.__module__.startswith("pydicom.") and isinstance(value, str | int | float):
            # DICOM's strings and numbers are plain values that remember their spelling.
            return next(base(value) for base in (str, int, float) if isinstance(value, base))
        raise EncodingError(f"it holds a {kind.__module__}.{kind.__qualname__}")

    def chunks(self) -> Iterator[Any]:
        """The large arrays' bytes in order. Their places are in `table` once this is exhausted."""
        offset = 0
        for record, array in self._large:
            stored = narrowest(array)
            yield bytes(padding := -offset % stored.alignment)
            record.update(stored=stored.str, offset=offset + padding)
            offset += padding + array.size * stored.itemsize
            for tile in tiles(array):
                yield np.ascontiguousarray(tile, stored).reshape(-1).view(np.uint8)

    def _number(self, value: Any) -> int:
        # An array that appears twice comes back as one array, as it does from `deepcopy`.
        if id(value) in self._numbers:
            return self._numbers[id(value)][1]
        record: dict[str, Any] = {}
        self._numbers[id(value)] = value, len(self.table)
        self.table.append(record)
        array = value
        if isinstance(value, torch.Tensor):
            record["tensor"] = [str(value.dtype), str(value.device)]
            if isinstance(value, MetaTensor):
                record["state"] = self.encode(vars(value))
            plain = value.as_subclass(torch.Tensor).cpu()
            try:
                array = (
                    plain.view(torch.int16) if plain.dtype == torch.bfloat16 else plain
                ).numpy()
            except (TypeError, RuntimeError) as error:
                raise EncodingError(f"it holds a tensor with no NumPy form ({error})") from error
        if array.dtype.hasobject or array.dtype.fields is not None:
            raise EncodingError(f"it holds an array of {array.dtype}")
        record.update(dtype=array.dtype.str, shape=array.shape)
        if array.nbytes <= _INLINE_BYTES:
            record["hex"] = array.tobytes().hex()
        else:
            self._large.append((record, np.ascontiguousarray(array)))
        return self._numbers[id(value)][1]


def _member(module: str, qualname: str, name: str) -> Enum | None:
    """Look only among what is already imported, and without running any `__getattr__`."""
    kind = reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part),
        qualname.split("."),
        sys.modules.get(module),
    )
    return kind.__members__.get(name) if isinstance(kind, type) and issubclass(kind, Enum) else None


def _torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise EncodingError(f"{name} is not a torch type")
    return dtype


_LEAVES: dict[str, Any] = {
    "bytes": bytes.fromhex,
    "enum": _member,
    "path": Path,
    "torch.dtype": _torch_dtype,
    "torch.device": torch.device,
    "numpy.dtype": np.dtype,
    "numpy.type": lambda name: np.dtype(name).type,
}


@dataclass
class Stored:
    """An array still in its file, perhaps in a narrower type. Reading it always copies."""

    record: dict[str, Any]
    mapping: mmap.mmap
    start: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.record["shape"])

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.record["dtype"]))

    def restore(self, voxels: Array) -> Any:
        """Copied voxels as the array or plain tensor that they came from."""
        if "tensor" not in self.record:
            return voxels
        dtype, device = self.record["tensor"]
        return torch.from_numpy(voxels).view(_torch_dtype(dtype)).to(device)

    def copy_to(self, out: Array, box: Box) -> None:
        if "hex" in self.record:
            out[...] = _inline(self.record)[box]
        else:
            offset, stored = self.start + self.record["offset"], np.dtype(self.record["stored"])
            Tiled(self.mapping, offset, self.shape, stored).copy_to(out, box)

    def read(self, box: Box | None = None) -> Any:
        box = box or tuple(slice(0, size) for size in self.shape)
        voxels = np.empty([part.stop - part.start for part in box], self.dtype)
        self.copy_to(voxels, box)
        return self.restore(voxels)


def with_state(tensor: torch.Tensor, state: dict[str, Any]) -> MetaTensor:
    """A MetaTensor with exactly this state; its constructor would fill in defaults."""
    result = tensor.as_subclass(MetaTensor)
    result.__dict__ = state
    return result


class Decoder:
    """Turns an Encoder's output back into values that share no memory with the file."""

    def __init__(self, table: list[dict[str, Any]], mapping: mmap.mmap, start: int) -> None:
        self._table, self._mapping, self._start = table, mapping, start
        self._arrays: dict[int, Any] = {}

    def decode(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        tag, *parts = node
        if tag == "array":
            return self._array(parts[0])
        if tag == "scalar":
            return self._array(parts[0])[()]
        if tag in _LEAVES:
            return _LEAVES[tag](*parts)
        values = [self.decode(part) if type(part) is list else part for part in parts]
        if tag == "dict":
            return dict(zip(values[::2], values[1::2], strict=True))
        return slice(*values) if tag == "slice" else _SEQUENCES[tag](values)

    def members(self, node: Any) -> dict[Any, Any]:
        """A dictionary's keys, each with its value still encoded. Empty for anything else."""
        if type(node) is not list or node[0] != "dict":
            return {}
        return dict(zip(map(self.decode, node[1::2]), node[2::2], strict=True))

    def stored(self, node: Any) -> Stored | None:
        """The array that `node` stands for, unread, or None if it stands for something else."""
        if type(node) is not list or node[0] != "array":
            return None
        return Stored(self._table[node[1]], self._mapping, self._start)

    def _array(self, number: int) -> Any:
        if number not in self._arrays:
            record = self._table[number]
            value: Any
            if "hex" in record and "tensor" not in record:
                value = _inline(record)
            else:
                value = Stored(record, self._mapping, self._start).read()
            if "state" in record:
                value = with_state(value, self.decode(record["state"]))
            self._arrays[number] = value
        return self._arrays[number]


def _inline(record: dict[str, Any]) -> Array:
    return np.ndarray(record["shape"], record["dtype"], bytearray.fromhex(record["hex"]))
