"""The verdict in a terminal."""

from pathlib import Path

from rich.console import Console
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from repro.records import Result, Table
from repro.report.folder import what_to_post


def _printable(text: str) -> str:
    """A stranger's result must not send escape codes to the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


def print_line(label: str, line: str, console: Console) -> None:
    console.print(Text.assemble((_printable(label), "bold"), _printable(line)))


def print_table(table: Table, console: Console) -> None:
    columns = (Column(Text(_printable(name)), overflow="fold") for name in table.columns)
    grid = Grid(*columns, box=None, pad_edge=False)
    for row in table.rows:
        grid.add_row(*(Text(_printable(cell)) for cell in row))
    console.print()
    print_line(table.title, "", console)
    console.print(grid)


def print_verdict(folder: Path, result: Result, console: Console) -> None:
    lines = [(result.case.title, "")]
    if result.status != "complete":
        lines.append((f"Not complete: {result.status}. ", "What was measured is kept."))
    lines += [(f"{label}: ", line) for label, line in result.summary.items()]
    lines += [(f"  {claim.verdict:>14}  ", claim.claim) for claim in result.claims]
    if not result.claims:
        unsaid = (one for one in result.findings if one.evidence not in result.summary.values())
        lines += [(f"{one.cause}: ", f"{one.evidence} {one.advice}") for one in unsaid]
    console.print()
    for label, line in lines:
        print_line(label, line, console)
    console.print(Text("\n" + what_to_post(folder, result)), soft_wrap=True)


def print_diagnosis(folder: Path, result: Result, console: Console) -> None:
    """A watched run: its loaders, each finding with its fix, and the verdict last."""
    for table in result.tables[:1]:
        console.print()
        for name, *cells in table.rows[:8] if table.title == "Loaders" else ():
            pairs = zip(table.columns[1:], cells, strict=True)
            facts = "; ".join(f"{column.lower()} {cell}" for column, cell in pairs if cell)
            print_line(f"Loader {name}", "", console)
            print_line("", f"    {facts}", console)
    for number, one in enumerate(result.findings, 1):
        console.print()
        print_line(f"{number}. {one.cause}: ", f"{one.evidence} {one.advice}", console)
        for line in one.fix.strip().splitlines():
            console.print(Text(f"    {_printable(line)}", "cyan"), soft_wrap=True)
    console.print()
    for label, line in result.summary.items():
        if label not in ("Evidence", "Fix"):
            print_line(f"{label}: ", line, console)
    console.print(Text("\n" + what_to_post(folder, result)), soft_wrap=True)
