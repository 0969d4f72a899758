"""Watch a user's command, keep its `result.json` current, and end with a run's folder."""

import contextlib
import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from repro.analysis import watched as exhibits
from repro.analysis.diagnosis import diagnose
from repro.errors import InputError
from repro.measure.command import Watched
from repro.measure.environment import environment
from repro.records import Case, Comparison, Result, Variant
from repro.report.folder import new_folder, now, save_result, write_run
from repro.report.privacy import Scrubber
from repro.report.terminal import print_diagnosis
from repro.runner import live
from repro.runner.cases import with_notebooks

CASE = Case(name="watch", title="Where does this training run's data loading spend its time?")
# Saves that nobody asked for come ever further apart, until they take this share of a core.
_SAVE_BUDGET, _SAVE_EVERY_S = 0.001, 2.0
_STATUS = {"finished": "complete", "interrupted": "interrupted"}


def _measured(blank: Result, watched: Watched) -> Result:
    trial, here = watched.trial(), blank.environment.model_copy()
    trainers = [process for process in trial.processes if process.role == "main"]
    here.versions, here.python = trial.versions, watched.collector.python or here.python
    # The command may have narrowed or raised what it inherited.
    here.cores = min(here.cores, sum(one.cores or 0 for one in trainers) or here.cores)
    limits = [one.open_files_limit for one in trainers if one.open_files_limit]
    here.open_files_limit = min(limits, default=here.open_files_limit)
    variant = Variant(name="your command", step="your own", trials=[trial])
    fields = {
        "status": _STATUS.get(trial.outcome, "failed"),
        "failure": trial.failure,
        "duration_s": trial.duration_s,
        "environment": here,
        "comparisons": [Comparison(title="As it ran", variants=[variant])],
    }
    return blank.model_copy(update=fields)


def _explained(blank: Result, watched: Watched) -> Result:
    result = _measured(blank, watched)
    [trial] = result.trials
    if findings := diagnose(trial, result.environment):
        result.findings = with_notebooks(findings)
    result.summary = exhibits.summary(trial, result.findings, watched.collector.attached)
    result.tables, result.figures = exhibits.tables(trial), exhibits.figures(trial)
    result.limits = exhibits.limits(trial)
    return result


def _say(console: Console, line: str) -> None:
    with contextlib.suppress(OSError, SystemExit):  # The terminal or the pipe may be gone.
        console.print(Text(f"repro: {line}"), soft_wrap=True)


def _follow(watched: Watched, blank: Result, folder: Path, scrub: Scrubber) -> None:
    due_s = _SAVE_EVERY_S
    with live.held(folder):
        while watched.follow():
            now_s = watched.sampler.now_s()
            if now_s > due_s or live.is_asked(folder):
                began_s = time.thread_time()
                # The last save says so if this fails, and the samples must go on meanwhile.
                with contextlib.suppress(Exception):
                    save_result(folder, _explained(blank, watched), scrub)
                affordable_s = (time.thread_time() - began_s) / _SAVE_BUDGET
                due_s = now_s + min(max(_SAVE_EVERY_S, affordable_s), 4 * now_s)


def watch_command(command: Sequence[str], out: Path, console: Console) -> int:
    """Return the command's exit code, or minus the signal that ended it."""
    scrub, folder = Scrubber(), new_folder(out, CASE.name)
    blank = Result(
        case=CASE,
        started=now(),
        environment=environment(),
        data="the script's own",
        rerun="repro watch -- $COMMAND",
        summary={"Verdict": "None yet: the command is starting."},
    )
    try:
        save_result(folder, blank, scrub)
        watched = Watched(command)
    except (InputError, OSError):
        shutil.rmtree(folder)
        raise
    _say(console, f"watching. For a report so far: repro report {shlex.quote(str(folder))}")
    with watched:
        try:
            _follow(watched, blank, folder, scrub)
            # The measurements first, should a scheduler's SIGKILL come before the drawing ends.
            save_result(folder, _measured(blank, watched), scrub)
            save_result(folder, result := _explained(blank, watched), scrub)
            result = write_run(folder, result, scrub)
        except Exception as error:
            _say(console, f"no report, but the command is not affected: {error!r}")
        else:
            with contextlib.suppress(OSError, SystemExit):
                print_diagnosis(folder, result, console)
    return watched.process.returncode
