"""A run's folder: made new, scrubbed, and never left looking more complete than it is."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from repro.analysis.metrics import epochs_of
from repro.errors import InputError
from repro.records import Record, Result, Table
from repro.report import pages, text

Scrub = Callable[[str], str]
_R = TypeVar("_R", bound=Record)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")


def new_folder(out: Path, name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    try:
        out.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = out / (stem if number == 1 else f"{stem}-{number}")
            try:
                folder.mkdir()
                break
            except FileExistsError:
                continue
    except OSError as error:
        raise InputError(
            f"can't make a run's folder in {out}: {error.strerror}. Choose another with --out"
        ) from error
    return folder.absolute()


def write_whole(path: Path, content: str | bytes) -> None:
    """Replace a file in one step, so that a kill or a full disk leaves the old one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    except OSError as error:  # A failed write does not say which file it was.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def scrubbed(record: _R, scrub: Scrub) -> _R:
    return type(record).model_validate_json(record.model_dump_json(context={"scrub": scrub}))


def save_result(folder: Path, result: Result, scrub: Scrub = str) -> None:
    content = result.model_dump_json(context={"scrub": scrub})
    write_whole(folder / "result.json", content + "\n")


def csv_text(table: Table) -> str:
    def cell(value: str) -> str:
        # A spreadsheet would run these as formulas. A negative number is left as it is.
        return (
            f"'{value}" if re.match(r"\s*(?:[=+@]|-(?![\d.,e]+(?: ?[\w%]+)?$))", value) else value
        )

    file = io.StringIO()
    csv.writer(file).writerows(map(cell, row) for row in (table.columns, *table.rows))
    return file.getvalue()


def _epochs(result: Result) -> list[Table]:
    """Every epoch of every trial as plain numbers, for a reader's own plots."""
    fields = ("start_s", "duration_s", "wait_s", "first_wait_s", "step_s", "batches", "samples")
    rows = [
        [each.title, variant.name, str(repeat), trial.outcome, str(index)]
        + [f"{getattr(epoch, field):.6g}" for field in fields]
        for each in result.comparisons
        for variant in each.variants
        for repeat, trial in enumerate(variant.trials)
        for index, epoch in enumerate(epochs_of(trial))
    ]
    columns = ["comparison", "variant", "repeat", "outcome", "epoch", *fields]
    return [Table(title="epochs", columns=columns, rows=rows)] if rows else []


def figure_file(name: str) -> str:
    return f"{text.slug(name)}.png"


def write_reports(folder: Path, result: Result) -> None:
    """Draw a result that is already scrubbed, as one read from `result.json` is."""
    from repro.report import figures  # matplotlib is slow to import.

    colours = figures.colours(result.figures)
    try:
        images = {figure.name: figures.draw(figure, colours) for figure in result.figures}
    except (ValueError, IndexError) as error:
        raise InputError(f"a figure's data don't fit together: {error}") from error
    for name, png in images.items():
        write_whole(folder / figure_file(name), png)
    taken: set[str] = set()
    for index, table in enumerate([*_epochs(result), *result.tables]):
        name = text.slug(table.title)
        write_whole(
            folder / (f"{name}-{index}.csv" if name in taken else f"{name}.csv"), csv_text(table)
        )
        taken.add(name)
    write_whole(folder / "report.html", pages.html(result, images))
    write_whole(folder / "report.md", pages.comment(result))


def write_run(folder: Path, result: Result, scrub: Scrub = str) -> Result:
    """Write the reports and then `result.json`, and return the result as it was written."""
    clean = scrubbed(result, scrub)
    try:
        write_reports(folder, clean)
        save_result(folder, clean)
    except BaseException:
        for name in ("report.md", "report.html"):
            (folder / name).unlink(missing_ok=True)
        raise
    return clean


def what_to_post(folder: Path, result: Result) -> str:
    main = [figure for figure in result.figures if figure.main] or result.figures
    drag = f", and drag in {folder / figure_file(main[0].name)}" if main else ""
    return f"Paste {folder / 'report.md'}{drag}.\nAll the figures are in {folder / 'report.html'}."
