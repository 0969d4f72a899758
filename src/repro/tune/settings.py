"""A loader's settings, and how to rebuild someone's loader with other ones."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

from repro.errors import InputError
from repro.tune.source import FileFunction

Maker = Callable[..., Iterable[Any]] | FileFunction
DEFAULT_PREFETCH = 2


@dataclass(frozen=True, order=True)
class LoaderSetting:
    """Ordered from small to large. `prefetch` is None where only the workers can be set."""

    workers: int
    prefetch: int | None = None
    persistent: bool = False

    def but(self, **changes: Any) -> Self:
        changed = replace(self, **changes)
        if changed.workers or changed.prefetch is None:
            return changed
        # Without workers the other two mean nothing, and must not make settings differ.
        return replace(changed, prefetch=DEFAULT_PREFETCH, persistent=False)

    def __str__(self) -> str:
        words = [f"{self.workers} worker{'s' * (self.workers != 1)}"]
        words += [f"prefetch {self.prefetch}"] * bool(self.workers and self.prefetch)
        return ", ".join(words + ["persistent"] * self.persistent)

    @property
    def code(self) -> str:
        if self.prefetch is None:
            return f"make_loader(num_workers={self.workers})"
        more = f", prefetch_factor={self.prefetch}, persistent_workers={self.persistent}"
        return f"DataLoader(..., num_workers={self.workers}{more if self.workers else ''})"


def resolve(make: Maker) -> Callable[..., Iterable[Any]]:
    function = make.load() if isinstance(make, FileFunction) else make
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise InputError(
            f"the loader must come from a function that needs no arguments: {error}"
        ) from error
    return function


@dataclass(frozen=True)
class _First:
    """A sampler that ends early, so that a short epoch starts and stops as a whole one does."""

    sampler: Iterable[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self.count)

    def __len__(self) -> int:
        return self.count


def build(make: Maker, setting: LoaderSetting | None, cut_to: int | None = None) -> Iterable[Any]:
    """The loader under `setting`, or as it is. `cut_to` shortens a map-style DataLoader's epoch."""
    function = resolve(make)
    if setting and setting.prefetch is None:
        return function(num_workers=setting.workers)
    loader: Any = function()
    # A DataLoader refuses some of these after its `__init__`, and a subclass's `__init__` can't be
    # called again with arguments that we don't know. Nothing reads them before an epoch starts.
    if setting:
        vars(loader).update(
            num_workers=setting.workers,
            prefetch_factor=setting.prefetch if setting.workers else None,
            persistent_workers=setting.persistent,
            timeout=loader.timeout if setting.workers else 0,
            _iterator=None,
        )
    if cut_to:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(loader)[name] = _First(getattr(loader, name), cut_to)
    return loader  # type: ignore[no-any-return]
