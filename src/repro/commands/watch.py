"""`repro watch`."""

import argparse
import contextlib
import os
import resource
import signal
import sys

from repro.commands import AddParser
from repro.commands.run import add_out_option
from repro.errors import InputError


def register(add: AddParser) -> None:
    parser = add(
        "watch",
        help="run your own training command, and name what slows its data loading",
        usage="repro watch [--out DIR] -- COMMAND...",
        description="Runs COMMAND unchanged and ends as it does. The verdict goes to standard "
        "error, and a report that is safe to post to a new folder.",
    )
    add_out_option(parser)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py"
    )
    parser.set_defaults(act=watch)


def watch(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise InputError("there is no command to watch. Try: repro watch -- python train.py")

    from rich.console import Console

    from repro.runner.watch import watch_command

    code = watch_command(command, options.out, Console(stderr=True))
    if code < 0:
        # The shell is to see the same death, but a core dump of this process would be no use.
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to set.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code
