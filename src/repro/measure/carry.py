"""Carry functions and classes defined in cells to a clean process, and on to its workers."""

import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle


def _from_a_cell(thing: object) -> bool:
    return isinstance(thing, type | FunctionType) and thing.__module__ == "__main__"


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []

    def reducer_override(self, thing: object) -> Any:
        if _from_a_cell(thing):
            self.definitions.append(thing)
        return super().reducer_override(thing)


def pack(thing: object) -> bytes:
    file = io.BytesIO()
    packer = _Packer(file)
    packer.dump(thing)
    packer.dump(list(packer.definitions))
    return file.getvalue()


def unpack(packed: bytes) -> Any:
    """Also make this process pass the cells' definitions on, and know them by name."""
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    thing = unpickler.load()
    for definition in unpickler.load():
        setattr(sys.modules["__main__"], definition.__name__, definition)
    ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign,assignment]
    return thing


def _by_value(pickler: ForkingPickler, thing: object) -> Any:
    # A spawned worker can't import a cell, which is where plain pickle would send it to look.
    return (unpack, (pack(thing),)) if _from_a_cell(thing) else NotImplemented
