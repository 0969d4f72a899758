"""The tables and sentences that a comparison of runs and a sweep share."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from repro.analysis import units
from repro.analysis.across.matching import Entry, Group, Side, has_finished, machine
from repro.analysis.change import CONFIDENCE, MIN_REPEATS, Change
from repro.analysis.metrics import Metric
from repro.analysis.tables import table
from repro.records import Result, Table

_T = TypeVar("_T")
_MOST_LISTED = 3


@dataclass(frozen=True)
class Shift:
    """A change that the repeats bear out."""

    name: str
    group: Group
    entry: Entry
    metric: Metric
    change: Change

    @property
    def what(self) -> str:
        measure = self.metric.label[0].lower() + self.metric.label[1:]
        return f"{where(self.name, self.group)}: {measure} {self.change}"

    @property
    def between(self) -> tuple[str, str]:
        return self.entry.side.label, self.entry.baseline.label if self.entry.baseline else ""

    def __str__(self) -> str:
        return "{} in {} than in {}".format(self.what, *self.between)


def where(name: str, group: Group) -> str:
    return f"“{name}”" if group.main else f"“{name}” ({group.title})"


def shifts(groups: Sequence[Group]) -> list[Shift]:
    """Those of the main comparison first, then by size."""
    found = [
        Shift(name, group, entry, metric, change)
        for group in groups
        for name, entry in group.entries()
        for metric in group.judged
        if (change := entry.change(metric)).verdict != "inconclusive"
    ]
    return sorted(found, key=lambda one: (not one.group.main, -abs(math.log(one.change.ratio))))


def listing(items: Sequence[object]) -> str:
    more = [f"and {len(items) - _MOST_LISTED} more"] * (len(items) > _MOST_LISTED)
    return "; ".join([*map(str, items[:_MOST_LISTED]), *more])


def _entries(groups: Sequence[Group]) -> Iterator[Entry]:
    return (entry for group in groups for _, entry in group.entries())


def obstacles(groups: Sequence[Group]) -> str:
    """Why nothing at all could be judged. Empty if something could."""
    reasons = {entry.obstacle for entry in _entries(groups) if entry.is_pair}
    if "" in reasons:
        return ""
    return " and ".join(sorted(reasons)) or "no variant finished in two of the runs"


def verdict_lines(groups: Sequence[Group]) -> dict[str, str]:
    if why := obstacles(groups):
        return {"Change": f"Inconclusive: {why}."}
    found, lines = shifts(groups), {}
    for label, word in (("Time", "faster"), ("Memory", "smaller")):
        some = [shift for shift in found if word in shift.metric.words]
        lines[label] = (
            f"{_sentence(some)}." if some else "Inconclusive: no change beyond the noise."
        )
    return lines


def _sentence(found: Sequence[Shift]) -> str:
    if len(found) == 1 or len({shift.between for shift in found}) > 1:
        return listing(found)
    return "In {} against {}, {}".format(*found[0].between, listing([one.what for one in found]))


def claim_lines(sides: Sequence[Side]) -> dict[str, str]:
    """The claims whose verdict is the opposite of the one on their side's baseline."""
    turned = []
    for side in sides:
        before = sides[side.against].result if side.against is not None else None
        old = {claim.claim: claim.verdict for claim in before.claims} if before else {}
        turned += [
            f"“{claim.claim.rstrip('.')}” becomes {claim.verdict} in {side.label}"
            for claim in (side.result.claims if side.result else ())
            if {claim.verdict, old.get(claim.claim)} == {"reproduced", "not reproduced"}
        ]
    return {"Claims": f"{listing(turned)}."} if turned else {}


def unfinished(groups: Sequence[Group]) -> list[str]:
    return [
        f"{where(name, group)} in {entry.side.label} ({entry.ending})"
        for group in groups
        for name, entry in group.entries()
        if entry.variant and not has_finished(entry.variant)
    ]


def _row(name: str, entry: Entry, judged: Sequence[Metric]) -> dict[str, object]:
    variant = entry.variant
    row: dict[str, object] = {"Variant": variant.name if variant else name, **entry.side.settings}
    if len(entry.side.settings) > 1:
        theirs = entry.baseline.settings.items() if entry.baseline else ()
        row["Against"] = ", ".join(f"{k} {v}" for k, v in theirs if v != entry.side.settings[k])
    for metric in judged:
        spread = metric.of(variant) if variant else None
        bound = "" if variant and variant.finished else "over "
        row[metric.label] = bound + spread.full if spread and spread.values else ""
        change = str(entry.change(metric)) if entry.is_pair else ""
        # Across machines even the bare percentage would be read as a result.
        if entry.is_pair and not entry.same_machine:
            change = "inconclusive"
        row[f"{metric.label} change"] = change
    return {**row, "n": len(variant.finished) if variant else 0, "Note": entry.note}


def side_table(group: Group, against: str) -> Table:
    rows = [_row(name, e, group.judged) for name, e in group.entries() if e.side.result]
    if not any(row["Note"] for row in rows):
        rows = [{key: cell for key, cell in row.items() if key != "Note"} for row in rows]
    note = (
        f"Median (range) over n processes. Each change is against {against}. Calling one takes "
        f"{MIN_REPEATS} repeats on each side, one kind of machine, and a "
        f"{units.percent(CONFIDENCE)} interval that excludes no change."
    )
    return table(group.title, rows, note, group.main)


def _by_side(
    title: str, first: str, sides: Sequence[Side], read: Callable[[Result], Mapping[str, str]]
) -> Table:
    values = {side.label: read(side.result) for side in sides if side.result}
    names = dict.fromkeys(name for each in values.values() for name in each)
    rows = [[name, *(each.get(name, "none") for each in values.values())] for name in names]
    return Table(title=title, columns=[first, *values], rows=rows)


def claims(sides: Sequence[Side]) -> Table:
    def verdicts(result: Result) -> dict[str, str]:
        return {claim.claim: claim.verdict for claim in result.claims}

    found = _by_side("The thread's claims", "Claim", sides, verdicts)
    return found.model_copy(update={"main": True})


def _facts(result: Result) -> dict[str, str]:
    here = result.environment
    return {
        **machine(here),
        "Case": result.case.name,
        "Data": result.data,
        **{f"parameter {name}": str(value) for name, value in result.parameters.items()},
        "Python": here.python,
        **here.versions,
        **here.variables,
        "Huge pages": here.huge_pages or units.NOT_AVAILABLE,
        "Size of /dev/shm": units.size(here.dev_shm_bytes),
        "Open-file limit": units.number(here.open_files_limit),
    }


def differences(sides: Sequence[Side]) -> Table:
    found = _by_side("What differs", "Setting", sides, _facts)
    return found.model_copy(update={"rows": [row for row in found.rows if len(set(row[1:])) > 1]})


def _shared(mappings: Sequence[Mapping[str, _T]]) -> dict[str, _T]:
    return {k: v for k, v in mappings[0].items() if all(each.get(k) == v for each in mappings)}


def _gathered(sides: Sequence[Side], read: Callable[[Result], Sequence[str]]) -> list[str]:
    """Every side's phrases, once each, with the sides named where it is not on all."""
    results = {side.label: side.result for side in sides if side.result}
    found: dict[str, list[str]] = {}
    for label, result in results.items():
        for phrase in filter(None, read(result)):
            found.setdefault(phrase, []).append(label)
    return [
        phrase if len(labels) == len(results) else f"{phrase} (in {'; '.join(labels)})"
        for phrase, labels in found.items()
    ]


def combined(blank: Result, sides: Sequence[Side]) -> Result:
    """`blank`, filled with what the sides have in common."""
    results = [side.result for side in sides if side.result] or [blank]
    places = [result.environment for result in results]
    shared = {
        "versions": _shared([here.versions for here in places]),
        "variables": _shared([here.variables for here in places]),
    }
    return Result(
        case=blank.case,
        started=blank.started,
        status="complete",
        environment=places[0].model_copy(update=shared),
        parameters=_shared([result.parameters for result in results]),
        data="; ".join(_gathered(sides, lambda result: [result.data])),
        synthetic=all(result.synthetic for result in results),
        stand_ins=_gathered(sides, lambda result: result.stand_ins),
        limits=[
            "The runs were made one after another, not interleaved: a machine that drifts between "
            "them can look like a change.",
            *_gathered(sides, lambda result: result.limits),
        ],
    )
