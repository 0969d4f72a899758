"""Where the making of a batch spends its time: which reader, transform or function."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from repro.analysis import units
from repro.analysis.diagnosis.costs import COLLATE, RECEIVE, SEND
from repro.records import Loader, Spot, Stage

# These only pass a sample on, so the fault lies with what they call.
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "generate_train_batch")
_CONTAINERS = ("Compose", "ComposeTransforms", "OneOf", "SomeOf", "RandomOrder", "Sequential")


@dataclass(frozen=True)
class Part:
    """A share of the making. `named` is False for the data set's own lines."""

    kind: str
    name: str
    share: float
    call: str = ""
    named: bool = True

    def __str__(self) -> str:
        return f"{self.name} ({self.call})" if self.call and self.call != self.name else self.name


def spots_of(loader: Loader) -> list[Spot]:
    """The stack samples or, in a record without any, the timed stages."""
    collate_s = loader.stages.get(COLLATE, Stage()).wall_s
    making_s = max(0, loader.fetched.wall_s - collate_s)
    spots = [spot for spot in loader.profile if spot.kind not in ("import", "collate")]
    if not loader.profile:
        spots = [
            Spot(
                path=[name], wall_s=one.wall_s, kind="read" if "load" in name.lower() else "compute"
            )
            for name, one in loader.stages.items()
            if name not in (SEND, RECEIVE, COLLATE)
        ]
        spots.append(Spot(wall_s=max(0, making_s - sum(spot.wall_s for spot in spots))))
    # In short fetches samples favour collating, which releases the interpreter's lock. It is timed.
    collating = [spot for spot in loader.profile if spot.kind == "collate"]
    return _scaled(spots, making_s, Spot()) + _scaled(collating, collate_s, Spot(kind="collate"))


def _scaled(spots: list[Spot], to_s: float, unseen: Spot) -> list[Spot]:
    total_s = sum(spot.wall_s for spot in spots)
    shares = [(spot, spot.wall_s / total_s) for spot in spots] if total_s else [(unseen, 1.0)]
    return [spot.model_copy(update={"wall_s": share * to_s}) for spot, share in shares]


def _steps(spot: Spot) -> list[str]:
    names = (name.removesuffix(".__call__").removesuffix(".forward") for name in spot.path)
    kept = (name for name in names if not name.endswith(_ENTRIES) and name not in _CONTAINERS)
    return list(dict.fromkeys(kept))


def _heaviest(weights: Iterable[tuple[str, float]], of_s: float) -> str:
    """The name that holds most of `of_s`, if one does."""
    totals: dict[str, float] = defaultdict(float)
    for name, wall_s in weights:
        totals[name] += wall_s
    return next((name for name, wall_s in totals.items() if wall_s * 2 > of_s), "")


def _part(loader: Loader, kind: str, spots: list[Spot], total_s: float) -> Part:
    wall_s = sum(spot.wall_s for spot in spots)
    chain: list[str] = []
    while True:
        below = [one for one in spots if _steps(one)[: len(chain)] == chain]
        steps = (("".join(_steps(one)[len(chain) :][:1]), one.wall_s) for one in below)
        if not (step := _heaviest(steps, wall_s)):
            break
        chain.append(step)
    call = _heaviest(((spot.call, spot.wall_s) for spot in spots), wall_s)
    entry = _heaviest((("".join(spot.path[-1:]), spot.wall_s) for spot in spots), wall_s)
    own = "collate" if kind == "collate" else entry or loader.dataset or "the data set"
    name = " > ".join(dict.fromkeys(chain[:1] + chain[-1:])) or own
    return Part(kind, name, wall_s / total_s, call, named=bool(chain))


def _readers(spots: list[Spot]) -> set[str]:
    """Steps that mostly read. Their conversions are part of that: a cache saves them too."""
    lead_s: dict[str, float] = defaultdict(float)
    for spot in spots:
        for step in _steps(spot)[:1]:
            lead_s[step] += spot.wall_s if spot.kind == "read" else -spot.wall_s
    return {step for step, seconds in lead_s.items() if seconds > 0}


def parts(loader: Loader, apart: tuple[str, ...] = ("read", "collate")) -> list[Part]:
    """Largest first. Each kind in `apart` is one part, and the rest go by transform."""
    spots = spots_of(loader)
    total_s = sum(spot.wall_s for spot in spots)
    groups: dict[tuple[str, str], list[Spot]] = {}
    readers = _readers(spots)
    for spot in spots:
        step = "".join(_steps(spot)[:1])
        kind = "read" if step in readers else spot.kind
        key = (kind, "") if kind in apart else ("compute", step)
        groups.setdefault(key, []).append(spot)
    found = [_part(loader, kind, group, total_s) for (kind, _), group in groups.items() if total_s]
    return sorted(found, key=lambda part: -part.share)


def breakdown(found: list[Part]) -> str:
    return ", ".join(
        f"{part} {units.percent(part.share)}" for part in found[:4] if part.share > 0.02
    )
