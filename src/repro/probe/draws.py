"""Digest the random generators that a data set can reach, without drawing from any."""

from __future__ import annotations

import functools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from time import monotonic_ns
from typing import Any, Callable
from zlib import adler32, crc32

from .events import emit, harmless
from .facts import library_file

FETCHES = 4
_OBJECTS, _ITEMS, _GENERATORS = 150, 40, 32
_BARE = ("RandomState", "Generator")
_Read = Callable[[Any], Any]


def _readers() -> dict[type, _Read]:
    readers: dict[type, _Read] = {random.Random: random.Random.getstate}
    if numpy := sys.modules.get("numpy.random"):
        readers[numpy.RandomState] = lambda generator: generator.get_state(legacy=False)
        readers[numpy.Generator] = lambda generator: generator.bit_generator.state
    if torch := sys.modules.get("torch"):
        readers[torch.Generator] = lambda generator: generator.get_state().numpy().tobytes()
    return readers


def _globals() -> Iterator[tuple[str, Any]]:
    yield "random", vars(random)["_inst"]
    if numpy := sys.modules.get("numpy.random"):
        yield "numpy.random", numpy.mtrand._rand
    if torch := sys.modules.get("torch"):
        yield "torch", torch.default_generator


def _may_hold(thing: Any) -> bool:
    """Transforms, data sets and helpers may hold a generator. Their data don't."""
    kind = type(thing)
    if kind in (list, tuple, dict):
        first = next(iter(thing.values() if kind is dict else thing), 0)
        inner = type(first)
        return inner.__name__ in _BARE or (inner not in (list, tuple, dict) and _may_hold(first))
    if issubclass(kind, (dict, list, type, types.ModuleType)) or hasattr(kind, "ndim"):
        return False
    return bool(kind.__dictoffset__) or kind is types.MethodType


def _parts(thing: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """What `thing` refers to, by name, found without running any of its code."""
    kind = type(thing)
    if kind in (list, tuple, dict):
        yield from (("", one) for one in islice(thing.values() if kind is dict else thing, _ITEMS))
    elif kind is types.MethodType:
        yield from (("", thing.__self__), ("", thing.__func__))
    elif kind is functools.partial:
        yield from (("", thing.func), *(("", one) for one in thing.args), *thing.keywords.items())
    elif kind is types.FunctionType:
        code = thing.__code__
        if not library_file(code.co_filename):
            yield from ((name, thing.__globals__.get(name)) for name in code.co_names)
            yield from zip(code.co_freevars, (c.cell_contents for c in thing.__closure__ or ()))
    else:
        for name, value in list(object.__getattribute__(thing, "__dict__").items()):
            yield f"{kind.__name__}.{name}", value
        for base in kind.__mro__[:-1]:
            if id(base) not in seen:
                seen.add(id(base))
                module = sys.modules.get(base.__module__)
                mine = not library_file(getattr(module, "__file__", None) or "")
                for name, value in list(vars(base).items()):
                    if mine or not callable(value):
                        yield f"{base.__name__}.{name}", value


@harmless
def _explore(thing: Any, seen: set[int], into: list[tuple[str, Any]]) -> None:
    into.extend(_parts(thing, seen))


def _generators(holders: tuple[Any, ...]) -> dict[str, Callable[[], Any]]:
    readers = _readers()
    found: dict[str, Callable[[], Any]] = {}
    seen: set[int] = set()
    parts = [*_globals(), *(("", holder) for holder in holders)]
    line: deque[Any] = deque()
    for _ in range(_OBJECTS):
        for name, part in parts:
            if id(part) in seen:
                continue
            if read := readers.get(type(part)):
                seen.add(id(part))
                name = name or type(part).__name__
                unique = f"{name} ({len(found)})" if name in found else name
                found[unique] = functools.partial(read, part)
            elif _may_hold(part):
                seen.add(id(part))
                line.append(part)
        if not line:
            break
        parts = []
        _explore(line.popleft(), seen, parts)
    return dict(islice(found.items(), _GENERATORS))


@harmless
def _digest(read: Callable[[], Any]) -> str:
    state = pickle.dumps(read())
    return f"{crc32(state):08x}{adler32(state):08x}"


class Draws:
    """The generators' states around one process's first fetches of an epoch."""

    def __init__(self, *holders: Any) -> None:
        self._reads, self._start_ns = _generators(holders), monotonic_ns()
        self._states: dict[str, list[str | None]] = {}
        self._moves: dict[str, int] = {}

    @harmless
    def before(self) -> None:
        self._before = {name: _digest(read) for name, read in self._reads.items()}

    @harmless
    def after(self, number: int | None) -> None:
        for name, read in self._reads.items():
            states = self._states.setdefault(name, [self._before[name]])
            states.append(_digest(read))
            if states[-1] != self._before[name] and all(states):
                self._moves[name] = self._moves.get(name, 0) + 1
        moved = {name: (self._states[name][:], moves) for name, moves in self._moves.items()}
        emit("draws", number, self._start_ns, moved)
