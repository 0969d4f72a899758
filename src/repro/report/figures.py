"""Draw a figure's record as a PNG."""

import io
import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from repro.analysis import charts, units
from repro.records import Figure, Panel, Series

# Okabe and Ito's palette, then two of Paul Tol's: all told apart by colour-blind readers.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#332288", "#999999")
_NEUTRAL = "#6f8799"
_FIXED = {
    charts.STEP: PALETTE[0],
    charts.WAIT: PALETTE[1],
    charts.LOAD: PALETTE[2],
    charts.FIRST_WAIT: PALETTE[3],
}
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "grid.color": "#e3e3e3",
    "legend.frameon": False,
    "text.parse_math": False,
}


def colours(figures: Iterable[Figure]) -> dict[str, str]:
    """A colour for each series' name, kept throughout, and unique in a figure if any is free."""
    chosen = dict(_FIXED)
    for figure in figures:
        names = [
            series.name
            for panel in figure.panels
            for series in panel.series
            if panel.kind != "bars" or len(panel.series) > 1
        ]
        for name in names:
            if name not in chosen:
                here = Counter(chosen.get(other) for other in set(names))
                chosen[name] = min(PALETTE, key=here.__getitem__)
    return chosen


def _array(values: Sequence[float | None]) -> NDArray[np.float64]:
    return np.array(values, dtype=float)


def _range(series: Series) -> NDArray[np.float64] | None:
    if not series.low:
        return None
    y = _array(series.y)
    return np.abs([y - _array(series.low), _array(series.high) - y])


def _rows(panel: Panel) -> list[str]:
    return list(dict.fromkeys(label for series in panel.series for label in series.labels))


def _lines(axes: Axes, panel: Panel, colour: Mapping[str, str]) -> None:
    used: Counter[str] = Counter()
    for series in panel.series:
        repeat = used[colour[series.name]]
        used[colour[series.name]] += 1
        marked = (panel.kind == "points" or len(series.y) == 1) and not series.dashed
        axes.errorbar(
            _array(series.x),
            _array(series.y),
            _range(series),
            label=series.name,
            color=colour[series.name],
            linestyle="--" if series.dashed else ("-", ":", "-.")[repeat % 3],
            marker="os^"[repeat % 3] if marked else "",
            markersize=4.5,
            capsize=3,
        )
    xs = _array([x for series in panel.series for x in series.x])
    if not panel.log_x and np.all(xs == np.round(xs)):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _areas(axes: Axes, panel: Panel, colour: Mapping[str, str]) -> None:
    axes.stackplot(
        _array(panel.series[0].x),
        [_array(series.y) for series in panel.series],
        labels=[series.name for series in panel.series],
        colors=[colour[series.name] for series in panel.series],
    )


def _bar_colours(series: Series, panel: Panel, colour: Mapping[str, str]) -> str | list[str]:
    if len(panel.series) > 1:
        return colour[series.name]
    # Rows keep the colours that they have as lines, unless a few would then stand out.
    known = all(name in colour for name in series.labels)
    return [colour[name] for name in series.labels] if known else _NEUTRAL


def _bars(axes: Axes, panel: Panel, colour: Mapping[str, str]) -> None:
    rows = _rows(panel)
    totals, ends = np.zeros(len(rows)), np.zeros(len(rows))
    known = np.zeros(len(rows), bool)
    for series in panel.series:
        at, lengths = [rows.index(label) for label in series.labels], _array(series.y)
        axes.barh(
            at,
            np.nan_to_num(lengths),
            left=totals[at],
            height=0.68,
            xerr=_range(series),
            label=series.name,
            color=_bar_colours(series, panel, colour),
            hatch="//" if series.dashed else None,
        )
        known[at] |= ~np.isnan(lengths)
        totals[at] += np.nan_to_num(lengths)
        ends[at] = np.fmax(totals[at], _array(series.high or series.y))
    for row in range(len(rows)):
        label = units.number(totals[row]) if known[row] else "no value"
        place: Any = (ends[row], row) if known[row] else (0, row)
        system = "data" if known[row] else axes.get_yaxis_transform()
        axes.annotate(
            label, place, (4, 0), xycoords=system, textcoords="offset points", va="center"
        )
    axes.use_sticky_edges = False
    axes.margins(x=0.1)


def _spans(axes: Axes, panel: Panel, colour: Mapping[str, str]) -> None:
    rows = _rows(panel)
    for series in (series for series in panel.series if series.y):
        start = _array(series.x)
        axes.barh(
            [rows.index(label) for label in series.labels],
            _array(series.y) - start,
            left=start,
            height=0.7,
            label=series.name,
            color=colour[series.name],
            edgecolor="white",
            linewidth=0.6 if len(series.y) < 100 else 0,
        )


def _draw_panel(axes: Axes, panel: Panel, colour: Mapping[str, str]) -> None:
    {"areas": _areas, "bars": _bars, "spans": _spans}.get(panel.kind, _lines)(axes, panel, colour)
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=textwrap.fill(panel.y_label, 26))
    positive = any(y and y > 0 for series in panel.series for y in series.y)
    for axis, is_log, name in ((axes.xaxis, panel.log_x, "x"), (axes.yaxis, panel.log_y, "y")):
        if is_log and positive:
            axes.set(**{f"{name}scale": "log"})
            axis.set_minor_formatter(NullFormatter())
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    if panel.x_names:
        axes.set_xticks(range(len(panel.x_names)), panel.x_names)
        axes.set_xlim(-0.3, len(panel.x_names) - 0.7)
    if rows := _rows(panel):
        axes.set_yticks(range(len(rows)), [textwrap.fill(row, 44) for row in rows])
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.grid(axis="x")
        if not panel.log_x:
            axes.set_xlim(left=0)
    else:
        axes.grid()
        if not panel.log_y:
            low, high = axes.get_ylim()
            has_negative = any(y and y < 0 for series in panel.series for y in series.y)
            has_any = any(y for series in panel.series for y in series.y)
            axes.set_ylim(low if has_negative else 0, high * 1.04 if has_any else 1)


def _height(panel: Panel) -> float:
    rows = _rows(panel)
    body = 0.32 * len(rows) + 0.7 if rows else max(2.3, 0.23 * len(panel.series) + 0.6)
    return min(body, 20) + 0.25 * bool(panel.title)


def draw(figure: Figure, colour: Mapping[str, str]) -> bytes:
    title = figure.title.replace("`", "")
    if len(title) > 88:  # Lines of about one length, so that no word is left alone on the last.
        title = textwrap.fill(title, min(88, len(title) // math.ceil(len(title) / 80) + 8))
    note = textwrap.fill(figure.note.replace("`", ""), 135)
    heights = [_height(panel) for panel in figure.panels]
    margins = 0.2 + 0.24 * len(title.splitlines()) + 0.17 * len(note.splitlines())
    with mpl.rc_context(_STYLE):
        canvas = Canvas((9, min(sum(heights) + margins, 60)), layout="constrained")
        grid = canvas.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for index, (axes, panel) in enumerate(zip(grid, figure.panels, strict=True)):
            above = figure.panels[index - 1] if index else None
            _draw_panel(axes, panel, colour)
            names = [series.name for series in panel.series if series.y]
            is_repeat = above and names == [series.name for series in above.series if series.y]
            if names and len(panel.series) > 1 and not is_repeat:
                handles, labels = axes.get_legend_handles_labels()
                labels = [textwrap.fill(label, 30) for label in labels]
                axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)
        _share_x(list(grid), figure.panels)
        _share_heights(list(grid), figure.panels)
        canvas.suptitle(title, x=0.01, ha="left", fontsize=11.5, fontweight="bold")
        if note:
            canvas.supxlabel(note, x=0.01, ha="left", fontsize=8.5, color="#59636e")
        png = io.BytesIO()
        canvas.savefig(png, format="png", dpi=110)
    return png.getvalue()


def _share_x(grid: Sequence[Axes], panels: Sequence[Panel]) -> None:
    """Panels with the same x label get the same range, so that they can be read together."""
    for label in {panel.x_label for panel in panels}:
        alike = [axes for axes, panel in zip(grid, panels, strict=True) if panel.x_label == label]
        lows, highs = zip(*(axes.get_xlim() for axes in alike), strict=True)
        for axes in alike:
            axes.set_xlim(min(lows), max(highs))


def _share_heights(grid: Sequence[Axes], panels: Sequence[Panel]) -> None:
    """Stacked areas of one quantity get one scale, since the eye compares their sizes."""
    stacks = [(a, p.y_label) for a, p in zip(grid, panels, strict=True) if p.kind == "areas"]
    for axes, label in stacks:
        axes.set_ylim(0, max(other.get_ylim()[1] for other, same in stacks if same == label))
