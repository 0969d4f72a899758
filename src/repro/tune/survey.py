"""A first short run of a loader: what it is, what may be changed, and how to time it."""

import inspect
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Self

from repro.analysis import metrics
from repro.analysis.metrics import Metric
from repro.errors import InputError
from repro.measure.pipeline import Pipeline, Step, note
from repro.probe import watched
from repro.probe.loaders import arrays
from repro.records import Batch, Trial
from repro.tune.settings import DEFAULT_PREFETCH, LoaderSetting, Maker, build, resolve

# Fewer batches than this for each worker would time little but the workers' start.
ROUNDS = 4
_QUEUES = {"Queue", "PatchQueue"}
# A training loop calls these between epochs, and a persistent worker keeps its old copy.
_EPOCH_HOOKS = ("set_epoch", "update_cache")


def _nested(dataset: Any, depth: int = 4) -> Iterator[Any]:
    """A data set, and those that it wraps or joins."""
    yield dataset
    own = getattr(dataset, "__dict__", {})
    joined = own["datasets"] if isinstance(own.get("datasets"), list) else ()
    for inner in (own.get("dataset"), own.get("data"), *joined) if depth else ():
        yield from _nested(inner, depth - 1)


def _build_and_describe(make: Maker) -> Iterable[Any]:
    from torch.utils.data import DataLoader, IterableDataset

    function = resolve(make)
    loader: Any = function()
    if not hasattr(loader, "__iter__"):
        raise InputError(
            f"the function returned a {type(loader).__name__}: return a DataLoader, "
            "or another iterable of batches"
        )
    datasets = list(_nested(getattr(loader, "dataset", None)))
    queued = any(kind.__name__ in _QUEUES for one in datasets for kind in type(one).__mro__)
    plain = isinstance(loader, DataLoader) and not queued
    argument = inspect.signature(function).parameters.get("num_workers")
    own = None
    if plain:
        prefetch = loader.prefetch_factor or DEFAULT_PREFETCH
        own = [loader.num_workers, prefetch, bool(loader.persistent_workers)]
    elif argument and isinstance(argument.default, int):
        own = [argument.default]
    indexed = plain and not isinstance(loader.dataset, IterableDataset)
    try:
        length = len(loader)
    except (TypeError, NotImplementedError):
        length = None
    hooked = any(hasattr(one, hook) for one in datasets for hook in _EPOCH_HOOKS)
    note(own=own, indexed=indexed, length=length, hooked=hooked)
    return loader  # type: ignore[no-any-return]


def _first_look(seconds: float, batches: int | None, loader: Any, step: Step, epochs: int) -> None:
    count, until_s = 0, math.inf
    for count, batch in enumerate(watched(loader), 1):
        if count == 1:
            until_s = time.monotonic() + seconds
            shapes = [
                f"{'×'.join(map(str, a.shape))} {getattr(a, 'dtype', '')}" for a in arrays(batch)
            ]
            note(contents=[shape.replace("torch.", "").strip() for shape in shapes[:6]])
        step(batch)
        if count >= batches if batches else count >= ROUNDS and time.monotonic() > until_s:
            note(batches=count, ended=False)
            return
    if not count:
        raise InputError("the loader gave no batch")
    note(batches=count, ended=True)


def _first_batches(count: int, loader: Any, step: Step, epochs: int) -> None:
    batches = watched(loader)
    for _ in range(epochs):
        for batch in islice(batches, count):
            step(batch)


def pilot(make: Maker, seconds: float, batches: int | None = None, **options: Any) -> Pipeline:
    """Take `batches` batches, or else as many as come in `seconds`. `options` are a Pipeline's."""
    look = partial(_first_look, seconds, batches)
    return Pipeline(partial(_build_and_describe, make), train=look, **options)


def _pace_s(batches: list[Batch], workers: int) -> float:
    """Time between arrivals, late in an epoch. Workers deliver in bursts, so count whole rounds."""
    last = batches[-1]
    for batch in batches[len(batches) // ROUNDS : -1]:
        if (last.index - batch.index) % workers == 0:
            passed_s = last.start_s + last.wait_s - batch.start_s - batch.wait_s
            return passed_s / (last.index - batch.index)
    return sum(batch.wait_s + batch.step_s for batch in batches) / len(batches)


def whole_epoch_s(length: int, trial: Trial) -> float:
    """A short epoch as measured, plus the batches that it left out at its closing pace."""
    if not (loader := trial.loader):
        return math.nan
    times_s = [
        epoch.duration_s + (length - epoch.batches) * _pace_s(batches, loader.workers or 1)
        for index, epoch in enumerate(loader.epochs)
        if (batches := [batch for batch in loader.batches if batch.epoch == index])
    ]
    return metrics.median(times_s[1:] or times_s)


@dataclass(frozen=True)
class Survey:
    """What the pilot found. `own` is None if there is nothing to set.

    A trial's epoch has `batches` batches, which with `whole` is all of them. `samples` is how many
    they held.
    """

    own: LoaderSetting | None
    batches: int
    samples: int = 0
    whole: bool = True
    length: int | None = None
    indexed: bool = True
    hooked: bool = False

    @classmethod
    def of(cls, trial: Trial) -> Self | None:
        """None if the pilot did not get to its end."""
        notes = trial.notes
        if "batches" not in notes:
            return None
        return cls(
            own=LoaderSetting(*notes["own"]) if notes["own"] else None,
            batches=notes["batches"],
            samples=sum(epoch.samples for epoch in metrics.epochs_of(trial)),
            whole=notes["ended"] or (notes["indexed"] and notes["batches"] == notes["length"]),
            **{name: notes[name] for name in ("length", "indexed", "hooked")},
        )

    @property
    def extrapolated(self) -> bool:
        return not self.whole and self.indexed and self.length is not None

    @property
    def fixed(self) -> dict[str, str]:
        """The settings that must be left alone, each with the reason."""
        if not self.own:
            reason = "This is no plain DataLoader: give its function a `num_workers` argument."
            return dict.fromkeys(("workers", "prefetch", "persistent"), reason)
        if self.own.prefetch is None:
            reason = "This is no plain DataLoader, so only its `num_workers` argument was varied."
            return dict.fromkeys(("prefetch", "persistent"), reason)
        reasons = {}
        if not (self.indexed or self.whole):
            reasons["workers"] = (
                "The workers were left alone: an iterable data set may repeat itself in each, "
                "which only whole epochs would show. Raise `batches` to an epoch's length."
            )
        if self.hooked:
            reasons["persistent"] = (
                "Persistence was left alone: the data set has `set_epoch` or `update_cache`, "
                "whose changes would not reach persistent workers."
            )
        return reasons

    @property
    def epoch(self) -> Metric:
        """The time that settings are compared by."""
        if self.extrapolated and self.length:
            return Metric("Epoch, extrapolated", partial(whole_epoch_s, self.length))
        return (
            metrics.EPOCH
            if self.whole
            else replace(metrics.EPOCH, label=f"First {self.batches} batches")
        )

    def pipeline(self, make: Maker, setting: LoaderSetting | None, **options: Any) -> Pipeline:
        """The loader under `setting`, with epochs of the length that was decided on."""
        if self.whole:
            return Pipeline(partial(build, make, setting), **options)
        if self.extrapolated and self.length and setting:
            count = min(self.length, max(self.batches, ROUNDS * setting.workers))
            return Pipeline(partial(build, make, setting, count), **options)
        train = partial(_first_batches, self.batches)
        return Pipeline(partial(build, make, setting), train=train, **options)
