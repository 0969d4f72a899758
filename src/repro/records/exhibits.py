"""Tables and figures as data, so that a report can be drawn again from the record alone."""

from typing import Literal

from repro.records.base import Record, Text


class Table(Record):
    title: Text
    columns: list[Text]
    rows: list[list[Text]]
    note: Text = ""
    # Shown open, near the top of the report. The others are folded.
    main: bool = False


class Series(Record):
    """In `lines`, `points` and `areas`, `y` against `x`. In `bars`, a length `y` for each of
    `labels`, stacked over the series. In `spans`, a stretch from `x` to `y` on each of `labels`.
    `low` and `high` give the range of `y`.
    """

    name: Text
    x: list[float | None] = []
    y: list[float | None]
    labels: list[Text] = []
    low: list[float | None] = []
    high: list[float | None] = []
    # For a prediction, a limit or a model, as against a measurement.
    dashed: bool = False


class Panel(Record):
    kind: Literal["lines", "points", "areas", "bars", "spans"]
    series: list[Series]
    title: Text = ""
    x_label: Text = ""
    y_label: Text = ""
    # Names for x = 0, 1, 2..., where the values are not numbers.
    x_names: list[Text] = []
    log_x: bool = False
    log_y: bool = False


class Figure(Record):
    """Panels drawn one above the other. The title states the finding."""

    name: Text
    title: Text
    panels: list[Panel]
    note: Text = ""
    main: bool = False
