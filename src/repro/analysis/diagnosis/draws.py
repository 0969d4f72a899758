"""Repeated augmentation, seen in the generators: shuffled inputs hide it in the outputs."""

from collections import defaultdict
from itertools import pairwise

from repro.analysis.diagnosis import fixes
from repro.analysis.diagnosis.naming import library_of, loader_name
from repro.records import Draws, Finding, Loader, Trial

_GLOBAL = ("random", "numpy.random", "torch")


def _may_repeat(trial: Trial, loader: Loader) -> bool:
    """Validation is meant to see the same data each time."""
    peers = [one for one in trial.loaders if one.pid == loader.pid and not one.inner]
    outer = next((one for one in peers if loader.inner and one.number == loader.parent), loader)
    if outer.trains is not None:
        return not outer.trains
    beside_training = outer.shuffle is False and any(one.shuffle for one in peers)
    return outer.grad_enabled is False or beside_training


def _by_generator(loader: Loader) -> dict[str, list[Draws]]:
    """One that moves only once is shuffling shards, for which workers rightly share a seed."""
    found = defaultdict(list)
    for draws in loader.draws or ():
        if draws.states and (draws.moves > 1 or len(draws.states) <= 2):
            found[draws.generator].append(draws)
    return found


def _start(loader: Loader, draws: Draws) -> tuple[str, ...]:
    """The state that its draws follow from.

    PyTorch seeds each worker before it fetches. A loader with workers of its own may seed them
    within a fetch, so there the state after the first move must match too.
    """
    if loader.library in ("repro", "batchgenerators") and draws.generator in _GLOBAL:
        return tuple(dict.fromkeys(draws.states))[:2]
    return (draws.states[0],)


def _repeats(loader: Loader, entries: list[Draws]) -> list[str]:
    epochs: dict[int, list[Draws]] = defaultdict(list)
    for draws in sorted(entries, key=lambda one: one.epoch):
        epochs[draws.epoch].append(draws)
    first = next(iter(epochs.values()))
    found = []
    if len({_start(loader, one) for one in first}) < len({one.pid for one in first}):
        found.append(f"in {len({one.pid for one in first})} workers")
    views = [[{_start(loader, one) for one in each} for each in epochs.values()]]
    # A seed set inside __getitem__ shows only after a batch. Without a backward pass to show that
    # this is training, it more likely makes synthetic data.
    if loader.trains:
        views.append([{tuple(one.states[1:]) for one in each} for each in epochs.values()])
    if len(epochs) > 1 and any(all(a & b for a, b in pairwise(seen)) for seen in views):
        found.append(f"in each of the {len(epochs)} epochs compared")
    return found


def duplicate_augmentation(trial: Trial, loader: Loader) -> Finding | None:
    if _may_repeat(trial, loader):
        return None
    found = {name: _repeats(loader, each) for name, each in _by_generator(loader).items()}
    names = [name for name, where in found.items() if where]
    if not names:
        return None
    return Finding(
        cause="duplicate-augmentation",
        culprit=", ".join(names[:4]),
        evidence=f"In the {loader_name(loader)}, the generator {names[0]} draws the same numbers "
        f"{', and '.join(found[names[0]])}."
        + f" So do {len(names) - 1} more generators."
        * (len(names) > 1),
        advice="Seed each generator from PyTorch's worker seed, which differs by worker and by "
        "epoch, and set no fixed seed inside the loop. If this loader is for validation, leave it.",
        fix=fixes.reseed(library_of(trial, loader), shared_generator=names[0] in _GLOBAL),
    )


def ranks_draw_alike(trial: Trial) -> Finding | None:
    ranks: dict[tuple[str, tuple[str, ...]], set[int]] = defaultdict(set)
    for loader in trial.loaders:
        if loader.rank is not None and not _may_repeat(trial, loader):
            for name, entries in _by_generator(loader).items():
                for draws in entries:
                    ranks[name, _start(loader, draws)].add(loader.rank)
    shared = [(len(each), name) for (name, _), each in ranks.items() if len(each) > 1]
    if not shared:
        return None
    count, name = max(shared)
    return Finding(
        cause="duplicate-augmentation",
        culprit=name,
        evidence=f"{count} ranks draw the same numbers from the generator {name}, each for its "
        "own samples.",
        advice="Add the rank to the seed.",
        fix="torch.manual_seed(seed + rank)  # in Lightning: seed_everything(seed, workers=True)",
    )
