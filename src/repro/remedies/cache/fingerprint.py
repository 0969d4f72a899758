"""A digest of everything that decides what a transform computes, stable between processes.

Library code counts by name and release. The user's code counts by its bytecode and by all that
it can reach: defaults, closures, globals, imports and class attributes.
"""

import copyreg
import dis
import hashlib
import os
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import resolve_name
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from monai.data import ImageReader

from .libraries import release

# Through these, code reads values that nothing in it refers to.
_UNTRACEABLE = {"globals", "eval", "exec", "__import__"}
_UNTRACEABLE_ATTRIBUTES = {"environ", "getenv", "import_module"}
# Python fills these in, some only once a class has been copied. None changes a result.
_BOOKKEEPING = {
    "__abstractmethods__", "__annotate_func__", "__annotations__", "__annotations_cache__",
    "__builtins__", "__cached__", "__dataclass_fields__", "__dataclass_params__", "__dict__",
    "__doc__", "__file__", "__firstlineno__", "__loader__", "__module__", "__orig_bases__",
    "__parameters__", "__path__", "__slotnames__", "__spec__", "__static_attributes__",
    "__warningregistry__", "__weakref__", "_abc_impl",
}  # fmt: skip
# MONAI's readers remember the last file that they read.
_READER_SCRATCH = {"filenames", "has_series"}


class FingerprintError(ValueError):
    """The value depends on something that can't be compared between runs."""


class Fingerprinter:
    """Call it for a value's digest. `texts` gathers the strings seen, as some may name files."""

    def __init__(self) -> None:
        self.texts: set[str] = set()
        # Holding each value keeps its id from being reused.
        self._seen: dict[int, tuple[object, str]] = {}
        self._depth = 0

    def __call__(self, value: Any) -> str:
        if type(value) is str:
            self.texts.add(value)
            return repr(value)
        if value is None or value is ... or type(value) in (bool, int, float, complex):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"cycle {self._depth}"
            self._depth += 1
            digest = hashlib.sha256(type(value).__name__.encode())
            try:
                for part in self._parts(value):
                    digest.update(self(part).encode() + b"\0")
            except FingerprintError:
                raise
            except Exception as error:  # Pickling hooks and imports run arbitrary code.
                raise FingerprintError(f"it holds a {type(value).__name__} ({error})") from error
            self._depth -= 1
            self._seen[id(value)] = value, digest.hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if value is os.environ or value is os.getenv:
            raise FingerprintError("it reads environment variables")
        if kind in (list, tuple):
            return value
        if kind in (dict, MappingProxyType):
            return [part for pair in value.items() for part in pair]
        if kind in (set, frozenset):
            return sorted(map(self, value))
        if kind in (bytes, bytearray):
            return [_hash(value)]
        if isinstance(value, PurePath):
            return [str(value)]
        if isinstance(value, Enum):
            return [kind, value.name, value.value]
        if isinstance(value, torch.Tensor):
            flat = value.detach().as_subclass(torch.Tensor).cpu().contiguous().reshape(-1)
            layout = f"{value.dtype} {value.device.type} {value.shape}"
            return [kind, layout, flat.view(torch.uint8).numpy(), vars(value)]
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, _hash(value.ravel().view(np.uint8))]
        if isinstance(value, type):
            return _class_parts(value)
        if isinstance(value, ModuleType):
            return _module_parts(value)
        return _callable_parts(value) or _object_parts(value)


def _hash(buffer: Any) -> str:
    return hashlib.sha256(buffer).hexdigest()


def _own(namespace: Any) -> dict[str, Any]:
    return {name: value for name, value in sorted(namespace.items()) if name not in _BOOKKEEPING}


def _library_name(value: Any) -> list[Any] | None:
    """The name of a class or function that a library exports under that name."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    found: Any = sys.modules.get(module or "")
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is value and (library := release(module)):
        return [library, f"{module}.{name}"]
    return None


def _class_parts(kind: type) -> list[Any]:
    if name := _library_name(kind):
        return name
    if kind.__module__ == "builtins":
        return [kind.__qualname__]
    members = _own(vars(kind))
    if issubclass(kind, Enum):
        members.pop("_value2member_map_", None)
    return [kind.__name__, kind.__bases__, members]


def _module_parts(module: ModuleType) -> list[Any]:
    if library := release(module.__name__):
        return [library, module.__name__]
    file = getattr(module, "__file__", None) or ""
    if file.endswith(tuple(EXTENSION_SUFFIXES)):
        return [Path(file).read_bytes()]
    # All of it, since a module can be handed on to code that reads any attribute.
    return [_own(vars(module))]


def _callable_parts(value: Any) -> list[Any] | None:
    if isinstance(value, CodeType):
        signature = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
        names = " ".join(value.co_names), " ".join(value.co_varnames)
        return [value.co_code, value.co_consts, value.co_exceptiontable, signature, names]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, GetSetDescriptorType | MemberDescriptorType):
        return [value.__name__]
    if callable(value) and (name := _library_name(value)):
        return name
    if isinstance(value, FunctionType):
        return list(_function_parts(value))
    if isinstance(value, BuiltinFunctionType):
        return [value.__qualname__, value.__self__, sys.modules.get(value.__module__)]
    # staticmethod, classmethod, lru_cache and numba's dispatchers
    if hasattr(value, "__wrapped__") and release(type(value).__module__):
        return [type(value), value.__wrapped__, getattr(value, "targetoptions", None)]
    return None


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__, vars(function))
    yield [cell.cell_contents for cell in function.__closure__ or ()]
    scope = function.__globals__
    if library := release(scope.get("__name__")):
        yield library
        return
    for operation, name, earlier in _instructions(function.__code__):
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            if name in _UNTRACEABLE:
                raise FingerprintError(f"{function.__qualname__} calls {name}")
            yield scope.get(name)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            if name in _UNTRACEABLE_ATTRIBUTES:
                raise FingerprintError(f"{function.__qualname__} uses {name}")
        elif operation == "IMPORT_NAME":
            level, members = earlier
            module = resolve_name("." * level + name, scope.get("__package__"))
            yield __import__(module, fromlist=members or ())
            yield import_module(module)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each operation, its argument and the two arguments before, in nested functions too."""
    arguments: list[Any] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname != "EXTENDED_ARG":
            yield instruction.opname, instruction.argval, arguments[-2:]
            arguments.append(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _object_parts(value: Any) -> list[Any]:
    """What pickle would save. Open files, locks and generators refuse, as they should."""
    kind = type(value)
    reduce = copyreg.dispatch_table.get(kind)
    recipe: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return [kind, recipe, getattr(value, "__dict__", None)]
    make, arguments, state, items, pairs = [*recipe, None, None, None][:5]
    if state and isinstance(value, ImageReader) and release(kind.__module__):
        state = {name: part for name, part in state.items() if name not in _READER_SCRATCH}
    return [kind, make, arguments, state, list(items or ()), list(pairs or ())]
