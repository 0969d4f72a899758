"""A result as an issue comment, and as a page with figures. One template makes both."""

import base64
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jinja2
from markdown_it import MarkdownIt

from repro.analysis import units
from repro.analysis.tables import outcome
from repro.records import Environment, Figure, Result
from repro.report import text

COMMENT_LIMIT = 60_000


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("repro.report"),
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters.update(
        inline=text.inline, block=text.block, table=text.table, seconds=units.seconds
    )
    templates.globals.update(grid=text.grid)
    return templates


def part(name: str, *args: object) -> str:
    """The Markdown of one section: `verdict`, `claims` or `findings`."""
    return str(getattr(_templates().get_template("parts.md.j2").module, name)(*args))


def machine(here: Environment) -> str:
    memory = units.size(here.usable_memory_bytes)
    return f"{here.cores:g} cores of {here.cpu}, {memory}, {', '.join(here.gpus) or 'no GPU'}"


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _settings(result: Result) -> list[tuple[str, str]]:
    here, trials = result.environment, result.trials
    methods = {each.start_method or "" for t in trials for each in t.loaders if each.workers}
    threaded = [process for trial in trials for process in trial.processes if process.threads]
    pools = {f"{p.role}: {_pairs(dict(sorted(p.threads.items())))}" for p in threaded}
    limits = [
        here.container_memory_bytes and units.size(here.container_memory_bytes),
        here.container_cores and f"{here.container_cores:g} cores",
    ]
    rows = {
        **{f"`{name}`": str(value) for name, value in result.parameters.items()},
        "Run": f"{result.started}, {units.seconds(round(result.duration_s))}",
        "System": f"{here.system}, Python {here.python}",
        "Libraries": _pairs(here.versions),
        "Container limits": ", ".join(str(limit) for limit in limits if limit) or "none",
        "Size of /dev/shm": units.size(here.dev_shm_bytes),
        "Open-file limit": units.number(here.open_files_limit),
        "Huge pages": here.huge_pages or units.NOT_AVAILABLE,
        "Variables": _pairs(here.variables),
        "Start methods": ", ".join(sorted(filter(None, methods))),
        "Thread pools seen": "; ".join(sorted(pools)),
    }
    return [(name, value) for name, value in rows.items() if value]


def markdown(
    result: Result, image: Callable[[Figure], str] | None = None, left_out: int = 0
) -> str:
    """With `image`, which gives each figure's address, the figures are included."""
    more = [table for table in result.tables if not table.main]
    rendered = (
        _templates()
        .get_template("report.md.j2")
        .render(
            result=result,
            figures=result.figures if image else [],
            image=image,
            more_tables=more[: len(more) - left_out],
            left_out=left_out,
            machine=machine(result.environment),
            settings=_settings(result),
            link=result.case.url if re.fullmatch(r"https://[\w./#-]+", result.case.url) else "",
            forked=any(p.role == "template" for trial in result.trials for p in trial.processes),
            broken=[
                f"{variant.name} ({outcome(trial)})"
                for comparison in result.comparisons
                for variant in comparison.variants
                for trial in variant.trials
                if trial.outcome in ("failed", "killed") and result.claims
            ],
        )
    )
    return re.sub(r"\n{3,}(?=[#<*|>!])", "\n\n", rendered).strip() + "\n"


def comment(result: Result) -> str:
    """Markdown without figures, short enough for GitHub to take."""
    for left_out in range(sum(not table.main for table in result.tables) + 1):
        if len(page := markdown(result, left_out=left_out)) < COMMENT_LIMIT:
            return page
    cut = "\n\nCut here to fit a comment. The rest is in `report.html`.\n"
    return page[: COMMENT_LIMIT - len(cut) - 1].rpartition("\n")[0] + cut


def to_html(source: str) -> str:
    return str(MarkdownIt("commonmark").enable("table").render(source))


def html(result: Result, images: Mapping[str, bytes]) -> str:
    """One self-contained page. `images` holds each figure's PNG, by the figure's name."""

    def embedded(figure: Figure) -> str:
        return "data:image/png;base64," + base64.b64encode(images[figure.name]).decode()

    body = to_html(markdown(result, embedded))
    return _templates().get_template("page.html.j2").render(title=result.case.title, body=body)
