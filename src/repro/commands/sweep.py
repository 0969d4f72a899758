"""`repro sweep`."""

import math
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from repro.commands import AddParser
from repro.commands.run import add_parameter_options, given_parameters
from repro.errors import InputError

if TYPE_CHECKING:
    from repro.runner.sweep import Executor

_N = TypeVar("_N", int, float)
_SLURM = {
    "partition": None,
    "account": None,
    "cores": 2,
    "memory_gib": 16,
    "gpus": 0,
    "minutes": 60,
    "share_nodes": False,
}


def at_least(kind: type[_N], least: float) -> Callable[[str], _N]:
    def number(text: str) -> _N:
        if not least <= kind(text) < math.inf:
            raise ArgumentTypeError(f"{text} is not a number of at least {least:g}")
        return kind(text)

    return number


def register(add: AddParser) -> None:
    parser = add("sweep", help="run a notebook over a grid of parameters and library releases")
    parser.add_argument("case", metavar="CASE|FILE.ipynb")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--grid", metavar="NAME=V1,V2", help="values of a parameter", **repeated)
    parser.add_argument(
        "--versions",
        metavar="PKG=V1,V2",
        help="releases of a library; `current` is the installed one",
        **repeated,
    )
    add_parameter_options(parser)
    parser.add_argument(
        "--lead",
        default="",
        metavar="TITLE",
        help="give the verdict on the notebook's comparison whose title starts like this",
    )
    parser.add_argument("--fresh", action="store_true", help="don't go on with an unfinished sweep")
    parser.add_argument("--executor", choices=("local", "slurm"), default="local")
    slurm = parser.add_argument_group("what each point asks of Slurm").add_argument
    slurm("--partition", metavar="NAME")
    slurm("--account", metavar="NAME")
    slurm("--cores", type=at_least(int, 1), metavar="N", help="default: %(default)s")
    slurm(
        "--memory",
        dest="memory_gib",
        type=at_least(float, 0.1),
        metavar="GIB",
        help="default: %(default)s",
    )
    slurm("--gpus", type=at_least(int, 0), metavar="N", help="default: %(default)s")
    slurm(
        "--time",
        dest="minutes",
        type=at_least(int, 1),
        metavar="MINUTES",
        help="default: %(default)s",
    )
    slurm(
        "--share-nodes",
        action="store_true",
        help="let other jobs disturb the timing, to start sooner",
    )
    parser.set_defaults(act=sweep, **_SLURM)


def _executor(options: Namespace) -> tuple["Executor", object]:
    """What runs the points, and what tells its machines from others."""
    from repro.analysis.across.matching import machine
    from repro.measure.environment import environment
    from repro.runner.slurm import Slurm, require_slurm
    from repro.runner.sweep import run_here

    asked = {name: getattr(options, name) for name in _SLURM}
    if options.executor == "local":
        if asked != _SLURM:
            raise InputError(
                "--partition, --cores and the other Slurm options need --executor slurm"
            )
        return run_here, machine(environment())
    require_slurm()
    # Time and memory are left out, so that points which ran out of them can be given more.
    return Slurm(**asked), (options.partition, options.cores, options.gpus, options.share_nodes)


def sweep(options: Namespace) -> int:
    from rich.console import Console

    from repro.commands.progress import progress_bar, tell
    from repro.report.terminal import print_verdict
    from repro.runner.cases import find_notebook
    from repro.runner.grid import make_grid
    from repro.runner.sweep import opened, run_sweep

    notebook, given = find_notebook(options.case), given_parameters(options)
    grid = make_grid(notebook, given, options.grid, options.versions, options.releases)
    execute, place = _executor(options)
    with (
        opened(grid, options.out, place, options.fresh, tell) as ongoing,
        progress_bar(notebook.case.name) as ongoing.progress,
    ):
        ongoing.lead = options.lead
        result = run_sweep(ongoing, execute)
    print_verdict(ongoing.folder, result, Console())
    if result.status != "complete":
        tell("The same command runs the points that are not complete, and only those.")
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return int(result.status != "complete")
