"""A watched run's loaders as a reader meets them: numbered, with their totals and their work."""

from dataclasses import dataclass

from repro.analysis import metrics
from repro.records import Epoch, Loader, Spot, Trial

KINDS = {
    "compute": "computing",
    "read": "reading files",
    "copy": "copying",
    "collate": "collating",
    "wait": "waiting",
    "import": "importing",
    "sleep": "sleeping",
}


@dataclass(frozen=True)
class Place:
    name: str
    kind: str
    share: float


def _spot_name(spot: Spot, loader: Loader) -> str:
    owner = spot.path[-1] if spot.path else "" if spot.kind == "collate" else loader.dataset
    # A transform is one thing to its user, but what a data set calls is the news.
    telling = spot.kind != "compute" or not spot.path or spot.path[-1].endswith("__getitem__")
    if spot.kind == "collate":
        return owner or "collate"
    return " → ".join(filter(None, (owner, spot.call if telling else ""))) or "the data set"


@dataclass(frozen=True)
class Shown:
    loader: Loader
    label: str

    @property
    def number(self) -> str:
        return self.label.partition(":")[0]

    @property
    def total(self) -> Epoch:
        return self.loader.total or Epoch(start_s=0)

    @property
    def waiting(self) -> float:
        return metrics.divide(self.total.wait_s, self.total.duration_s)

    @property
    def epochs(self) -> list[Epoch]:
        """Without a last one that was cut short, which would look like a sudden gain."""
        epochs = self.loader.epochs
        is_cut = len(epochs) > 1 and epochs[-1].batches < epochs[-2].batches
        return epochs[:-1] if is_cut else epochs

    @property
    def epoch_s(self) -> float:
        return metrics.median(epoch.duration_s for epoch in self.epochs[1:] or self.epochs)

    @property
    def fetch_s(self) -> float:
        return metrics.divide(self.loader.fetched.wall_s, self.loader.fetched.calls)

    @property
    def places(self) -> list[Place]:
        """Where its fetches spent their time, largest first."""
        seconds: dict[tuple[str, str], float] = {}
        for spot in self.loader.profile:
            asleep = (spot.kind, spot.call) == ("compute", "sleep")
            key = _spot_name(spot, self.loader), KINDS["sleep" if asleep else spot.kind]
            seconds[key] = seconds.get(key, 0) + spot.wall_s
        whole_s = sum(seconds.values())
        places = (Place(*key, part_s / whole_s) for key, part_s in seconds.items() if part_s)
        return sorted(places, key=lambda place: -place.share)


def shown(trial: Trial) -> list[Shown]:
    """Every loader that did anything, in the order that they were first used."""
    used = [
        loader
        for loader in trial.loaders
        if loader.epochs or loader.fetches or loader.waiting_s is not None
    ]
    used.sort(key=lambda one: (one.rank or 0, one.pid, _family(one), one.inner))
    numbers = {(one.pid, one.number): index for index, one in enumerate(used, 1)}
    several_ranks = len({loader.rank for loader in used} - {None}) > 1

    def label(loader: Loader) -> str:
        parent = numbers.get((loader.pid, -1 if loader.parent is None else loader.parent))
        notes = [
            f"rank {loader.rank}" * (several_ranks and loader.rank is not None),
            (f"feeds {parent}" if parent else "in the background") * loader.inner,
            "training" * bool(loader.trains and not loader.inner),
            "no gradients" * (loader.grad_enabled is False and not loader.inner),
        ]
        said = ", ".join(filter(None, notes))
        name = f"{loader.name} of {loader.dataset}" if loader.dataset else loader.name
        return f"{numbers[loader.pid, loader.number]}: {name}" + f" ({said})" * bool(said)

    return [Shown(loader, label(loader)) for loader in used]


def _family(loader: Loader) -> int:
    return loader.number if loader.parent is None else loader.parent


def fronts(trial: Trial, most: int = 4) -> list[Shown]:
    """The loaders that the script itself waited on, those that it spent the longest on first."""
    every = [one for one in shown(trial) if one.loader.epochs]
    outer = [one for one in every if not one.loader.inner] or every
    return sorted(outer, key=lambda one: -one.total.duration_s)[:most]


def makers(trial: Trial, most: int = 4) -> list[Shown]:
    """The loaders whose fetches were sampled, those with the most work first."""
    sampled = [one for one in shown(trial) if one.places]
    return sorted(sampled, key=lambda one: -one.loader.fetched.wall_s)[:most]
