"""`repro run`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from repro.commands import AddParser


def add_parameter_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--size",
        choices=("smoke", "quick", "reported"),
        help="smoke proves that it runs, quick (the default) reaches verdicts in about 3 minutes, "
        "and reported uses the thread's own sizes",
    )
    parser.add_argument(
        "-p",
        dest="pairs",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter; `repro list CASE` shows them",
    )
    parser.add_argument("-f", dest="file", type=Path, metavar="PARAMS.yaml", help="-p overrides it")
    parser.add_argument(
        "--out", type=Path, default=Path("results"), metavar="DIR", help="default: results"
    )


def given_parameters(options: Namespace) -> dict[str, Any]:
    from repro.runner.parameters import from_yaml

    given = (from_yaml(options.file) if options.file else {}) | dict(options.pairs)
    return given | ({"size": options.size} if options.size else {})


def register(add: AddParser) -> None:
    parser = add("run", help="run a notebook and write its report")
    parser.add_argument("case", metavar="CASE|all|FILE.ipynb")
    add_parameter_options(parser)
    parser.set_defaults(act=run)


def run(options: Namespace) -> int:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
    from rich.text import Text

    from repro.report.terminal import print_verdict
    from repro.runner.cases import find_notebook, notebook_paths
    from repro.runner.parameters import check
    from repro.runner.run import check_inputs, run_notebook

    given = given_parameters(options)
    names = notebook_paths() if options.case == "all" else [options.case]
    notebooks = [find_notebook(name) for name in names]
    # With `all`, a parameter goes to the notebooks that have it.
    check({name: one for each in notebooks for name, one in each.parameters.items()}, given)
    jobs = [
        (each, check_inputs(each, {k: v for k, v in given.items() if k in each.parameters}))
        for each in notebooks
    ]
    console, errors, code = Console(), Console(stderr=True), 0
    for notebook, values in jobs:
        columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn())
        label = TextColumn("{task.description}", markup=False)
        # A slow redraw, since it shares the cores with the measured processes.
        with Progress(*columns, label, console=errors, transient=True, refresh_per_second=1) as bar:
            task = bar.add_task(notebook.case.name)

            def show(done: int, total: int, heading: str) -> None:
                if not errors.is_terminal and heading != bar.tasks[0].description:
                    errors.print(Text(f"[{done}/{total}] {heading}"))
                bar.update(task, completed=done, total=total, description=heading)  # noqa: B023

            done = run_notebook(notebook, values, options.out, show)
        print_verdict(done.folder, done.result, console)
        if done.result.status == "interrupted":
            raise KeyboardInterrupt
        if done.result.status == "failed":
            errors.print(Text.from_ansi(f"repro: {done.error}"), soft_wrap=True)
            code = 1
    return code
