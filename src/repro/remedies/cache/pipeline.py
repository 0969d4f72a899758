"""A Compose, split into the part that is cached and the part that runs for every sample."""

import os
import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from monai.data import get_track_meta
from monai.transforms import Compose, MapTransform, RandomizableTrait, Transform, apply_transform
from monai.transforms.lazy.functional import apply_pending_transforms
from monai.transforms.utils import convert_to_contiguous

from .crops import CROPS
from .fingerprint import Fingerprinter, FingerprintError
from .libraries import stack_versions
from .sources import Sources

# Raise it whenever the same pipeline would give a different file.
_FORMAT = 1
_MONAI_SWITCHES = ("USE_META_DICT", "MONAI_TRACE_TRANSFORM", "BUILD_MONAI")


class Pipeline:
    """`compose`, with a private copy of its first `cached` transforms as they were when given."""

    # MONAI seeds whatever it finds through a data set's `__dict__`; it must find `compose` once.
    __slots__ = ("_head", "_last_seen", "_texts", "cached", "compose", "deterministic", "key")

    def __init__(self, compose: Compose) -> None:
        self.compose = compose
        # OneOf, SomeOf and RandomOrder are Composes that don't run their transforms in turn.
        steps = compose.transforms if type(compose).__call__ is Compose.__call__ else ()
        self.deterministic = next(
            (number for number, step in enumerate(steps) if not _deterministic(step)), len(steps)
        )
        self._head: list[Any] = []
        for step in steps[: self.deterministic]:
            try:
                Fingerprinter()(step)
                self._head.append(deepcopy(step))
            except (FingerprintError, TypeError, RuntimeError) as error:
                warnings.warn(
                    f"Caching stops before {type(step).__name__}, which can't be fingerprinted: "
                    f"{error}. Move it later, or give it only plain values, to cache more.",
                    stacklevel=4,
                )
                break
        self.cached = len(self._head)
        if compose.transforms and not self.deterministic:
            first = steps[0] if steps else compose
            warnings.warn(
                f"Nothing is cached, as the pipeline starts with a {type(first).__name__}. Only "
                "MONAI transforms before the first random one are cached: wrap a function in "
                "Lambda, and call flatten() on a Compose of Composes.",
                stacklevel=4,
            )
        fingerprinter = Fingerprinter()
        self.key = self._last_seen = self._fingerprint(fingerprinter)
        self._texts = sorted(fingerprinter.texts)

    def run_cached(self, item: Any, sources: Sources) -> Any:
        """Compute what is to be stored, telling `sources` of each file that it comes from."""
        compose, data = self.compose, deepcopy(item)
        sources.add_named(self._texts, folders=False)
        # A fresh copy each time, since readers keep state and builds may run in threads.
        for step in deepcopy(self._head):
            sources.add_named(_visible(step, data))
            with sources.recording():
                data = apply_transform(
                    step,
                    data,
                    map_items=compose.map_items,
                    unpack_items=compose.unpack_items,
                    log_stats=compose.log_stats,
                    lazy=compose.lazy,
                    overrides=compose.overrides,
                )
        if not sources.stamps:
            # The transforms must have joined a folder of their own to a name, for a C++ reader.
            sources.add_named(self._texts)
        if self.cached < self.deterministic:
            return data  # Lazy operations stay pending, to be fused with the steps to come.
        return _contiguous(apply_pending_transforms(data, None, compose.overrides))

    def run_rest(self, data: Any) -> Any:
        if self.cached < self.deterministic:
            data = _contiguous(self.compose(data, start=self.cached, end=self.deterministic))
        return self.run_from(data, self.deterministic)

    def run_from(self, data: Any, start: int) -> Any:
        return self.compose(data, start=start) if start < len(self.compose.transforms) else data

    def leading_crop(self) -> Any | None:
        """The first uncached transform, if it is a crop that can be read straight from a file."""
        compose = self.compose
        crop = next(iter(compose.transforms[self.cached :]), None)
        if crop is None or type(crop) not in CROPS:
            return None
        # A lazy crop is fused with later resampling, which reads beyond the crop.
        return None if (crop.lazy if compose.lazy is None else compose.lazy) else crop

    def edited(self) -> bool:
        """Whether a global or a closure that the cached steps read has changed since `note`."""
        return self._current() != self._last_seen

    def note(self) -> None:
        """Accept what the steps themselves changed by running, such as a memo or a counter."""
        self._last_seen = self._current()

    def _current(self) -> str:
        try:
            return self._fingerprint(Fingerprinter())
        except FingerprintError as error:
            return str(error)

    def _fingerprint(self, fingerprinter: Fingerprinter) -> str:
        compose = self.compose
        options = compose.map_items, compose.unpack_items, compose.lazy, compose.overrides
        switches = [os.environ.get(name) for name in _MONAI_SWITCHES]
        settings = get_track_meta(), torch.get_default_dtype(), switches, stack_versions()
        finished = self.cached == self.deterministic
        return Fingerprinter()([_FORMAT, fingerprinter(self._head), options, settings, finished])


def _deterministic(step: Any) -> bool:
    """CacheDataset's rule. A plain function might be random, so it ends the cached part."""
    return isinstance(step, Transform) and not isinstance(step, RandomizableTrait)


def _contiguous(data: Any) -> Any:
    return convert_to_contiguous(data, memory_format=torch.contiguous_format)


def _visible(step: Any, data: Any) -> Any:
    """The part of the data in which `step` might find a path to read."""
    by_key = isinstance(step, MapTransform) and type(step).__module__.startswith("monai.")
    return [data.get(key) for key in step.keys] if by_key and isinstance(data, Mapping) else data
