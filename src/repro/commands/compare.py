"""`repro compare`."""

import re
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from repro.commands import AddParser
from repro.commands.run import add_out_option
from repro.commands.sweep import at_least
from repro.errors import InputError

if TYPE_CHECKING:
    from repro.records import Result, Table

REGRESSION, CANNOT_JUDGE = 1, 3
# Far more than any notebook has, and few enough to tabulate at once.
_MOST_VARIANTS = 1000


def register(add: AddParser) -> None:
    parser = add("compare", help="set runs side by side, against the first")
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a run's folder, its result.json, or a folder of repeated runs",
    )
    parser.add_argument(
        "--fail-on-regression",
        action="store_true",
        help=f"exit with {REGRESSION} if a later run is slower, larger or no longer finishes, "
        f"and with {CANNOT_JUDGE} if that can't be judged",
    )
    parser.add_argument(
        "--tolerance",
        type=at_least(float, 0),
        default=10,
        metavar="PERCENT",
        help="a smaller change is not a regression (default: %(default)s)",
    )
    add_out_option(parser)
    parser.set_defaults(act=compare_runs)


def _load(path: Path) -> "Result":
    from repro.analysis.across.compare import check_values, pooled
    from repro.records import load_result

    inside = [] if (path / "result.json").exists() else sorted(path.glob("*/result.json"))
    results = [load_result(each) for each in inside or [path]]
    variants = sum(len(each.variants) for result in results for each in result.comparisons)
    if variants > _MOST_VARIANTS:
        raise InputError(
            f"{path} has {variants:,} variants, and {_MOST_VARIANTS:,} can be compared"
        )
    for result in results:
        check_values(result)
    if any(result.status == "complete" and not result.trials for result in results):
        hint = ". For a sweep, name the runs in its points folder" * (path / "points").is_dir()
        raise InputError(f"{path} holds no measurements of its own{hint}")
    try:
        return pooled(results) if inside else results[0]
    except InputError as error:
        raise InputError(f"the runs in {path} are not repeats: {error}. Name one") from error


def _narrow(table: "Table") -> "Table":
    """It fits a terminal without the ranges and counts, and with each note under its variant."""
    from repro.analysis import tables

    rows = []
    for cells in table.rows:
        plain = (re.sub(r" \([^()]*–[^()]*\)$", "", cell) for cell in cells)
        row = dict(zip(table.columns, plain, strict=True))
        row.pop("n", None)
        if note := row.pop("Note", ""):
            row["Variant"] += f" ({note})"
        rows.append(row)
    return tables.table(table.title, rows)


def compare_runs(options: Namespace) -> int:
    from rich.console import Console

    from repro.analysis.across.compare import LETTERS, compare
    from repro.report.folder import new_folder, now, scrubbed, write_run
    from repro.report.privacy import Scrubber
    from repro.report.terminal import print_line, print_table, print_verdict

    if not 2 <= len(options.runs) <= len(LETTERS):
        raise InputError(f"compare takes 2 to {len(LETTERS)} runs, and has {len(options.runs)}")
    try:
        compared = compare([_load(path) for path in options.runs], now(), options.tolerance / 100)
        result = scrubbed(compared.result, Scrubber())
    except InputError:
        raise
    except (ArithmeticError, ValueError) as error:
        raise InputError(f"a run holds values that no measurement gives: {error}") from error
    folder, console = new_folder(options.out, "compare"), Console()
    write_run(folder, result)
    for letter, path in zip(LETTERS, options.runs, strict=False):
        print_line(f"Run {letter}: ", str(path), console)
    for table in result.tables:
        if table.main:
            print_table(_narrow(table), console)
    print_verdict(folder, result, console)
    if not options.fail_on_regression:
        return 0
    for regression in compared.regressions:
        print_line("Regression: ", regression, console)
    if compared.regressions:
        return REGRESSION
    if compared.blind:
        print_line("A regression could not have been seen: ", compared.blind, console)
        return CANNOT_JUDGE
    print_line("No regression ", f"beyond {options.tolerance:g}%.", console)
    return 0
