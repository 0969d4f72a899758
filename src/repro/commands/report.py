"""`repro report`."""

from argparse import Namespace
from pathlib import Path

from repro.commands import AddParser


def register(add: AddParser) -> None:
    parser = add("report", help="draw a run's reports again from its result.json")
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder or its result.json")
    parser.set_defaults(act=report)


def report(options: Namespace) -> None:
    from rich.console import Console

    from repro.records import load_result
    from repro.report.folder import write_reports
    from repro.report.terminal import print_verdict
    from repro.runner import live

    folder = options.run if options.run.is_dir() else options.run.parent
    live.refresh(folder)
    result = load_result(options.run)
    write_reports(folder, result)
    print_verdict(folder, result, Console())
