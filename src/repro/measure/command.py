"""Run a user's command with the probe attached, as if its shell had, and follow it to its end."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repro import probe
from repro.errors import InputError
from repro.measure.collector import Collector
from repro.measure.sampler import Sampler, signal_name
from repro.measure.stuck import Stuck
from repro.records import Failure, Sample, Trial

_TICK_S = 0.25
# The share of one core for the cheap counters, and again for PSS. The counters get less when the
# command fills the cores.
_BUDGET, _TIGHT_BUDGET = 0.008, 0.004
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Slurm and Lightning use these to ask for a checkpoint.
_RELAYED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)


def _is_tight(old: Sample | None, new: Sample | None) -> bool:
    if not old or not new or new.busy_s is None or new.idle_s is None:
        return False
    whole_s = new.busy_s + new.idle_s - (old.busy_s or 0) - (old.idle_s or 0)
    own_s = new.cpu_s - old.cpu_s
    return own_s > 0.75 * whole_s


class _Relay:
    """Pass on the signals that only this process got. The command gets each signal once.

    A terminal or a scheduler signals a whole process group, the command included. An idle `cat`
    in that group shows by its death when that was so.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: list[int] = []
        self.received: list[int] = []
        self._witness = self._new_witness()
        # Under nohup a signal is ignored, and has to stay so for the command.
        heeded = [one for one in _RELAYED if signal.getsignal(one) is not signal.SIG_IGN]
        self._before = {one: signal.signal(one, self._note) for one in heeded}

    def _note(self, number: int, frame: Any) -> None:
        self._pending.append(number)

    def _new_witness(self) -> subprocess.Popen[bytes]:
        env = {"PATH": os.pathsep.join([*os.get_exec_path(), os.defpath])}
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=self._folder, env=env)

    def pass_on(self, process: subprocess.Popen[bytes]) -> None:
        if not self._pending:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._witness.wait(0.2)
        to_group = -(self._witness.returncode or 0)
        if self._witness.returncode is not None:
            self._witness.communicate()
            self._witness = self._new_witness()
        numbers, self._pending = self._pending, []
        for number in dict.fromkeys(numbers):
            if number != to_group:
                process.send_signal(number)
        self.received += [number for number in numbers if number in _ENDING]

    def close(self) -> None:
        self._witness.communicate()
        for number, handler in self._before.items():
            signal.signal(number, handler)


class Watched:
    """In a `with` block, call `follow()` until it returns False. `trial()` is the record so far.

    Signals do not interrupt the block, so that the report can be written in it.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="repro-", ignore_cleanup_errors=True)
        folder, origin_ns = Path(self._scratch.name), time.monotonic_ns()
        self._relay = _Relay(folder)
        try:
            env = probe.environment(str(folder))
            self.process = subprocess.Popen(command, env=env, close_fds=False)
        except OSError as error:
            self._relay.close()
            self._scratch.cleanup()
            raise InputError(
                f"can't run {command[0]!r}: {error.strerror}. Give the whole command, "
                "as in: repro watch -- python train.py"
            ) from error
        self.collector = Collector(folder, origin_ns)
        self.sampler = Sampler(self.process.pid, origin_ns, budget=_BUDGET, chase_peaks=False)
        self._stuck = Stuck(folder, self.collector)
        self._due_s = self._cost_s = 0.0
        self._has_begun = False

    def __enter__(self) -> "Watched":
        return self

    def __exit__(self, *error: object) -> None:
        # Whatever went wrong on this side, the training goes on to its own end.
        while self._wait(_TICK_S):
            pass
        self._relay.close()
        self.collector.close()
        self._scratch.cleanup()

    def _wait(self, seconds: float) -> bool:
        """Return whether the command still runs."""
        until_s = time.monotonic() + seconds
        while True:
            self._relay.pass_on(self.process)
            left_s = until_s - time.monotonic()
            if self.process.poll() is not None or left_s <= 0:
                return self.process.returncode is None
            time.sleep(left_s)

    def follow(self) -> bool:
        sampler = self.sampler
        running = self._wait(_TICK_S)
        self.collector.poll()
        if not running or sampler.now_s() >= self._due_s:
            before_s, last = sampler.cpu_s - sampler.memory_cpu_s, sampler.samples.last
            sampler.tick(self.collector.pinned)
            budget = _TIGHT_BUDGET if _is_tight(last, sampler.samples.last) else _BUDGET
            if self.collector.has_begun and not self._has_begun:
                # The cache is built and the workers are up. With a large one the next reading may
                # be minutes away, and the first epoch is a warm-up anyway.
                self._has_begun = True
                sampler.catch_up()
            self._stuck.check(set(sampler.counters), sampler.now_s())
            cost_s = sampler.cpu_s - sampler.memory_cpu_s - before_s
            # One dear tick, such as the first, is no reason to look away.
            gap_s, self._cost_s = min(cost_s, self._cost_s) / budget, cost_s
            self._due_s = sampler.now_s() + min(gap_s, 5) - _TICK_S / 2
        return running

    def trial(self) -> Trial:
        code = self.process.returncode
        trial = self.collector.trial(self.sampler, running=code is None)
        trial.exit_code, crash = code, self.collector.crash
        if code is None:
            trial.outcome = "interrupted"
        elif self._relay.received or code in (-signal.SIGINT, -signal.SIGTERM):
            names = [signal_name(number) for number in self._relay.received or [-code]]
            trial.outcome = "interrupted"
            trial.failure = Failure(kind="stopped", signal=names[0])
            for process in trial.processes:
                process.signal = None if process.signal in names else process.signal
        elif code < 0:
            trial.outcome = "killed"
            trial.failure = Failure(kind="process died", signal=signal_name(-code))
        elif code:
            trial.outcome, trial.failure = "failed", crash or Failure(kind=f"exit code {code}")
        return trial
