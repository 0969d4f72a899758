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


def _repeats(loader: Loader, entries: list[Draws]) -> list[str]:
    epochs: dict[int, list[Draws]] = defaultdict(list)
    for draws in sorted(entries, key=lambda one: one.epoch):
        epochs[draws.epoch].append(draws)
    first = next(iter(epochs.values()))
    starts = {draws.states[0] for draws in first}
    found = []
    # One class may hold several generators, so only different processes are compared.
    if len({(one.pid, one.states[0]) for one in first}) > len(starts):
        found.append(f"in {len({one.pid for one in first})} workers")
    # A seed set inside __getitem__ shows only after a batch. Without a backward pass to show that
    # this is training, it more likely makes synthetic data.
    for part in [slice(1), slice(1, None)][: 2 if loader.trains else 1]:
        seen = [{tuple(one.states[part]) for one in each} for each in epochs.values()]
        if len(seen) > 1 and all(before & after for before, after in pairwise(seen)):
            return [*found, f"in each of the {len(seen)} epochs compared"]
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
    ranks: dict[tuple[str, str], set[int]] = defaultdict(set)
    for loader in trial.loaders:
        if loader.rank is not None and not _may_repeat(trial, loader):
            for name, entries in _by_generator(loader).items():
                for draws in entries:
                    ranks[name, draws.states[0]].add(loader.rank)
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
