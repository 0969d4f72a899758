"""The `repro` command. Each subcommand imports what it needs only when it runs."""

import argparse
import signal
import sys
from collections.abc import Sequence

from repro.commands import cases, compare, report, run, sweep, watch
from repro.errors import InputError

COMMANDS = (cases, run, watch, sweep, compare, report)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="repro", description="Reproduce, explain and fix data-loading troubles in PyTorch."
    )
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        command.register(subcommands.add_parser)
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(options.act(options) or 0)
    except InputError as error:
        message, code = str(error), 2
    except ModuleNotFoundError as error:
        from repro.remedies.extras import missing

        message, code = missing(error.name, "slurm" if error.name == "submitit" else "notebooks"), 2
    except OSError as error:
        message, code = str(error), 1
    except KeyboardInterrupt:
        message, code = "interrupted", 130
    print(f"repro: {message}", file=sys.stderr)
    return code
