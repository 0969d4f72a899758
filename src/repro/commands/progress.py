"""Progress on standard error: a bar in a terminal, and a line for each change elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.text import Text

from repro.runner.run import Progress

_errors = Console(stderr=True)


def tell(message: str) -> None:
    _errors.print(Text.from_ansi(message), soft_wrap=True)


@contextmanager
def progress_bar(first: str) -> Iterator[Progress]:
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn())
    label = TextColumn("{task.description}", markup=False)
    # A slow redraw, since it shares the cores with the measured processes.
    with Bar(*columns, label, console=_errors, transient=True, refresh_per_second=1) as bar:
        task = bar.add_task(first)

        def show(done: int, total: int, heading: str) -> None:
            if not _errors.is_terminal and heading != bar.tasks[0].description:
                tell(f"[{done}/{total}] {heading}")
            bar.update(task, completed=done, total=total, description=heading)

        yield show
