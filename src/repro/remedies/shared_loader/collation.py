"""Run the user's collate function in a worker so that the batch lands in reused buffers."""

import itertools
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..transport.buffers import Mappings, Pool, Ticket
from ..transport.parts import LARGE_BYTES, is_plain, join, split

# Unpickling takes no context, so a parcel finds its iterator's buffers by a number.
_MAPPINGS: weakref.WeakValueDictionary[int, Mappings] = weakref.WeakValueDictionary()
_addresses = itertools.count()


class _Parcel:
    """Unpickles as the batch itself, so PyTorch's pinning thread needs to know nothing of it."""

    def __init__(self, opener: Callable[..., Any], *contents: Any) -> None:
        self.recipe = opener, contents

    def __reduce__(self) -> Any:
        return self.recipe


def _open(address: int, skeleton: bytes, *ticket: Any) -> Any:
    return join(skeleton, _MAPPINGS[address].open(Ticket(*ticket)))


class SharingCollate:
    """Stands in for `collate` in the workers whose buffers `mappings` receives."""

    def __init__(self, collate: Callable[[Any], Any], mappings: Mappings) -> None:
        self.collate = collate
        self.address = next(_addresses)
        _MAPPINGS[self.address] = mappings
        self.allocator: _Allocator | None = None

    def __call__(self, samples: Any) -> _Parcel:
        if self.allocator is None:
            self.allocator = _Allocator()
        with self.allocator:
            batch = self.collate(samples)
        skeleton, parts = split(batch)
        if not parts and not self.allocator.pool.in_use:
            return _Parcel(pickle.loads, skeleton)
        return _Parcel(_open, self.address, skeleton, *self.allocator.pool.send(parts))


class _Allocator:
    """While entered, the two calls by which collate functions allocate a batch use the pool.

    PyTorch and MONAI stack into `_new_shared`, and TorchIO calls plain `torch.stack`. A batch made
    in any other way is still right, at the price of one copy.
    """

    def __init__(self) -> None:
        self.pool = Pool()
        self._thread = threading.get_ident()
        self._torch_stack = torch.stack
        self._torch_new_shared = torch.UntypedStorage._new_shared

    def __enter__(self) -> None:
        torch.stack = self._stack
        torch.UntypedStorage._new_shared = self._new_shared  # type: ignore[method-assign]

    def __exit__(self, *_: object) -> None:
        torch.stack = self._torch_stack
        torch.UntypedStorage._new_shared = self._torch_new_shared  # type: ignore[method-assign]

    def _new_shared(self, size: int, *, device: Any = "cpu") -> Any:
        if torch.device(device).type != "cpu" or threading.get_ident() != self._thread:
            return self._torch_new_shared(size, device=device)
        if size < LARGE_BYTES:
            return torch.UntypedStorage(size)
        return torch.from_numpy(self.pool.empty(size)).untyped_storage()

    def _stack(self, tensors: Any, *args: Any, **options: Any) -> torch.Tensor:
        dim = args[0] if args else options.get("dim", options.get("axis", 0))
        if dim == 0 and options.get("out") is None and self._poolable(tensors):
            first = tensors[0]
            memory = self.pool.empty(first.nbytes * len(tensors))
            out = torch.frombuffer(memory, dtype=first.dtype).view(len(tensors), *first.shape)
            options["out"] = out
        return self._torch_stack(tensors, *args, **options)

    def _poolable(self, tensors: Any) -> bool:
        return (
            isinstance(tensors, list | tuple)
            and len(tensors) > 0
            and all(type(t) is torch.Tensor and is_plain(t) for t in tensors)
            and tensors[0].nbytes * len(tensors) >= LARGE_BYTES
            and len({tensor.dtype for tensor in tensors}) == 1
            and threading.get_ident() == self._thread
        )
