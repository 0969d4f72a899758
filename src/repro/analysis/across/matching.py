"""Find the same variant in several runs, and judge each run's against another's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from repro.analysis import metrics, units
from repro.analysis.change import MIN_REPEATS, Change, change
from repro.analysis.metrics import Metric
from repro.analysis.tables import outcome, typical
from repro.records import Environment, Result, Variant

# A shorter set-up is mostly the scheduler's noise, however steady it looks.
LEAST_SETUP_S = 0.1


@dataclass(frozen=True)
class Side:
    """One run among several. `settings` name it, and `against` is the index of its baseline."""

    settings: Mapping[str, str]
    result: Result | None
    against: int | None = None

    @property
    def label(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.settings.items())


def machine(here: Environment) -> dict[str, str]:
    """What must be equal for two runs' times to be comparable."""
    return {
        "CPU": here.cpu,
        "Cores": f"{here.cores:g}",
        # The total moves by a few megabytes from one boot to the next.
        "Memory": f"{here.usable_memory_bytes / units.GIB:.0f} GiB",
        "GPUs": ", ".join(here.gpus) or "none",
        "System": here.system,
    }


def has_finished(variant: Variant | None) -> bool:
    return bool(variant and variant.trials[-1].outcome == "finished")


def _samples(variant: Variant) -> float:
    return metrics.per_epoch(lambda epoch: epoch.samples)(typical(variant))


@dataclass(frozen=True)
class Entry:
    """A variant on one side, with its counterpart on that side's baseline. Either may be absent."""

    side: Side
    variant: Variant | None
    baseline: Side | None
    before: Variant | None

    @property
    def is_pair(self) -> bool:
        return has_finished(self.variant) and has_finished(self.before)

    @property
    def same_machine(self) -> bool:
        one, other = self.side.result, self.baseline and self.baseline.result
        return bool(one and other and machine(one.environment) == machine(other.environment))

    @property
    def obstacle(self) -> str:
        """Why no change can be called, whatever the numbers are."""
        if not (self.variant and self.before and self.is_pair):
            return "no counterpart"
        if not self.same_machine:
            return "another machine"
        fewest = min(len(self.variant.finished), len(self.before.finished))
        return f"fewer than {MIN_REPEATS} repeats" if fewest < MIN_REPEATS else ""

    @property
    def ending(self) -> str:
        return outcome(self.variant.trials[-1]) if self.variant else "not measured"

    def change(self, metric: Metric) -> Change:
        unknown = float("nan")
        if not (self.variant and self.before and self.is_pair):
            return Change(unknown, unknown, unknown, metric.words)
        found = change(self.before, self.variant, metric)
        slowest_s = max(metrics.SETUP.of(each).median for each in (self.before, self.variant))
        is_noise = metric is metrics.SETUP and slowest_s < LEAST_SETUP_S
        return replace(found, low=unknown, high=unknown) if self.obstacle or is_noise else found

    @property
    def note(self) -> str:
        """What a reader must know before trusting this entry's changes."""
        if not has_finished(self.variant):
            return self.ending
        if not self.baseline:
            return ""
        if not (self.variant and self.before and self.is_pair):
            return "no finished counterpart"
        notes = [] if self.same_machine else ["another machine"]
        old, new = _samples(self.before), _samples(self.variant)
        if old < new or new < old:
            notes.append(f"{units.number(new)} samples an epoch, against {units.number(old)}")
        if self.before.step != self.variant.step:
            notes.append(f"another step ({self.variant.step})")
        return "; ".join(notes)


@dataclass(frozen=True)
class Group:
    """One comparison across the sides. Each variant has an entry for each side, in order."""

    title: str
    main: bool
    variants: dict[str, list[Entry]]

    @cached_property
    def judged(self) -> tuple[Metric, ...]:
        found = (entry.variant for _, entry in self.entries() if entry.variant)
        slow = any(metrics.SETUP.of(variant).median >= LEAST_SETUP_S for variant in found)
        return (metrics.EPOCH, *[metrics.SETUP] * slow, metrics.PEAK_PSS)

    def entries(self) -> Iterator[tuple[str, Entry]]:
        return ((name, entry) for name, each in self.variants.items() for entry in each)


def _common_names(names: Sequence[Sequence[str]]) -> dict[str, str]:
    """The name that each goes by across runs, given each run's names.

    A name such as "2 workers" follows a parameter. Its numbers are ignored, and read "N", unless
    some run needs them to tell two names apart.
    """
    families: dict[str, set[str]] = {}
    for name in {name for run in names for name in run}:
        families.setdefault(re.sub(r"(?<![A-Za-z\d])\d+(?:[.,]\d+)*", "N", name), set()).add(name)
    runs = [set(run) for run in names]
    return {
        name: pattern if len(kin) > 1 and all(len(kin & run) < 2 for run in runs) else name
        for pattern, kin in families.items()
        for name in kin
    }


def _entries(sides: Sequence[Side], found: Sequence[Variant | None]) -> list[Entry]:
    return [
        Entry(side, variant, None, None)
        if side.against is None
        else Entry(side, variant, sides[side.against], found[side.against])
        for side, variant in zip(sides, found, strict=True)
    ]


def leads(lead: str, title: str) -> bool:
    return bool(lead) and title.lower().startswith(lead.lower())


def match(sides: Sequence[Side], lead: str = "") -> list[Group]:
    """The main comparison comes first: the first whose title starts with `lead`, or the one that
    its own report leads with, or else the last.
    """
    runs = [side.result.comparisons if side.result else [] for side in sides]
    titles = _common_names([[each.title for each in run] for run in runs])
    measured: dict[str, list[list[Variant]]] = {}
    for index, run in enumerate(runs):
        for each in run:
            if variants := [variant for variant in each.variants if variant.trials]:
                measured.setdefault(titles[each.title], [[] for _ in sides])[index] = variants
    tables = [table for side in sides if side.result for table in side.result.tables]
    leading = [titles.get(table.title) for table in tables if table.main]
    chosen = [title for title in measured if leads(lead, title)]
    main = next(
        (title for title in (*chosen, *leading, *reversed(measured)) if title in measured), None
    )
    groups = []
    for title, by_side in measured.items():
        names = _common_names([[variant.name for variant in each] for each in by_side])
        named = [{names[variant.name]: variant for variant in each} for each in by_side]
        entries = {
            name: _entries(sides, [each.get(name) for each in named])
            for name in dict.fromkeys(name for each in named for name in each)
        }
        groups.append(Group(title, title == main, entries))
    return sorted(groups, key=lambda group: not group.main)
