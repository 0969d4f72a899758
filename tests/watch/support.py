"""Run scripts under the watcher, as a user's shell would."""

import signal
import subprocess
import sys
import textwrap
import time

from repro.measure.command import Watched

REPRO = [sys.executable, "-m", "repro"]


def write(folder, source, name="train.py"):
    (folder / name).write_text(textwrap.dedent(source))
    return str(folder / name)


def follow(command, until=lambda trial: False):
    """The trial of a command, without a report. It is sent SIGTERM once `until(trial)` holds."""
    deadline = time.monotonic() + 400
    with Watched(command) as watched:
        while watched.follow():
            if until(watched.trial()) or time.monotonic() > deadline:
                watched.process.terminate()
        trial = watched.trial()
        watched.sampler.tree.kill()  # A hung worker outlives its script.
        return trial


def trial_of(folder, source, *arguments, outcome="finished", **options):
    trial = follow([sys.executable, write(folder, source), *arguments], **options)
    assert trial.outcome == outcome, trial.failure
    return trial


def start_watch(folder, *command, **options):
    """`repro watch` in a process group of its own, with its output piped."""
    return subprocess.Popen(
        [*REPRO, "watch", "--out", folder / "out", "--", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        cwd=folder,
        # A test run in a shell's background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def run_folder(folder):
    [run] = (folder / "out").iterdir()
    return run


def by_dataset(trial):
    return {loader.dataset: loader for loader in trial.loaders}


def share(loader, matches):
    whole_s = sum(spot.wall_s for spot in loader.profile)
    return sum(spot.wall_s for spot in loader.profile if matches(spot)) / whole_s
