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
        "--with",
        dest="releases",
        action="append",
        default=[],
        metavar="PKG==VERSION",
        help="use another release of a library, installed aside from this environment",
    )
    add_out_option(parser)


def add_out_option(parser: ArgumentParser) -> None:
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

    from repro.commands.progress import progress_bar, tell
    from repro.report.terminal import print_verdict
    from repro.runner.cases import find_notebook, notebook_paths
    from repro.runner.parameters import check
    from repro.runner.releases import not_imported, parse_releases, release_environment
    from repro.runner.run import check_inputs, run_notebook

    given, releases = given_parameters(options), parse_releases(options.releases)
    names = notebook_paths() if options.case == "all" else [options.case]
    notebooks = [find_notebook(name) for name in names]
    # With `all`, a parameter goes to the notebooks that have it.
    check({name: one for each in notebooks for name, one in each.parameters.items()}, given)
    jobs = [
        (each, check_inputs(each, {k: v for k, v in given.items() if k in each.parameters}))
        for each in notebooks
    ]
    env, code = release_environment(releases, tell), 0
    for notebook, values in jobs:
        with progress_bar(notebook.case.name) as show:
            done = run_notebook(notebook, values, options.out, show, env)
        print_verdict(done.folder, done.result, Console())
        if done.result.status == "interrupted":
            raise KeyboardInterrupt
        if done.result.status == "failed":
            tell(f"repro: {done.error}")
            code = 1
            continue
        for release in not_imported(releases, done.result.environment.versions):
            tell(f"repro: no measured process imported {release.name}, so {release} played no part")
    return code
