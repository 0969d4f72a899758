"""Send a sweep's points to Slurm, one job each, and wait for them.

Jobs are followed by name through `squeue`. submitit would ask `sacct`, and so wait for ever for a
killed job on a cluster without accounting. The names also let a new process adopt the jobs of one
that was killed.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repro.errors import InputError
from repro.runner.sweep import Sweep, Task

_LONGEST_PAUSE_S = 30


def require_slurm() -> None:
    import submitit  # noqa: F401 (the command line names the extra that is missing)

    if missing := [
        name for name in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(name)
    ]:
        raise InputError(
            f"--executor slurm needs Slurm's commands, and these are not on PATH: "
            f"{', '.join(missing)}. Run it on a cluster's login node, or use --executor local"
        )


def _slurm(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise InputError(
            f"Slurm does not answer: {done.stderr.strip()}\n"
            "Any jobs that were sent go on, and the same command gathers them."
        )
    return done.stdout


def _queue() -> dict[str, str]:
    """The state of each of this user's jobs that has not ended, by name."""
    lines = _slurm("squeue", "--all", "--noheader", f"--user={os.getuid()}", "--format=%T %j")
    return {name: state for state, _, name in (one.partition(" ") for one in lines.splitlines())}


def _name(task: Task) -> str:
    return f"repro-{hashlib.sha256(bytes(task.folder)).hexdigest()[:10]}-{task.point.number}"


def _in_job(task: Task) -> None:
    # submitit ignores the signal with which Slurm ends a job. Here it saves what was measured.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        error = task.run()
    except KeyboardInterrupt:
        error = "the job was cancelled, or reached its time limit"
    print(error, file=sys.stderr)


def _last_words(task: Task) -> str:
    logs = sorted(task.work.glob("*_log.err"), key=lambda log: log.stat().st_mtime)
    if not logs:
        return f"its job left no log. Was it cancelled, or can the node not see {task.work}?"
    lines = logs[-1].read_text(errors="replace").strip().splitlines()
    return "\n".join([*lines[-3:], f"The job's log is {logs[-1]}"])


@dataclass(frozen=True)
class Slurm:
    partition: str | None
    account: str | None
    cores: int
    memory_gib: float | None
    gpus: int
    minutes: int
    share_nodes: bool

    def _submit(self, task: Task) -> None:
        import submitit

        executor = submitit.SlurmExecutor(str(task.work))
        executor.update_parameters(
            job_name=_name(task),
            partition=self.partition,
            account=self.account,
            ntasks_per_node=1,
            cpus_per_task=self.cores,
            # Slurm 22.05 does not pass this on from sbatch to srun.
            srun_args=[f"--cpus-per-task={self.cores}"],
            gpus_per_node=self.gpus or None,
            time=self.minutes,
            # A neighbour on the node would disturb the timing.
            exclusive=not self.share_nodes or None,
            signal_delay_s=0,
            wckey=None,
            additional_parameters={"chdir": Path.cwd(), "no-requeue": True}
            | ({"mem": f"{round(self.memory_gib * 1024)}M"} if self.memory_gib else {}),
        )
        try:
            executor.submit(_in_job, task)
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"Slurm refused the job: {error}") from error

    def __call__(self, sweep: Sweep, tasks: Sequence[Task]) -> None:
        waiting = {_name(task): task for task in tasks}
        try:
            queue = _queue()
            for name, task in waiting.items():
                result = sweep.result_of(task.point)  # An adopted job may have just ended.
                if name not in queue and not (result and result.status == "complete"):
                    self._submit(task)
            self._wait(sweep, waiting)
        except KeyboardInterrupt:
            for name in waiting:
                _slurm("scancel", f"--user={os.getuid()}", f"--name={name}")
            raise

    @staticmethod
    def _wait(sweep: Sweep, waiting: dict[str, Task]) -> None:
        start_s = time.monotonic()
        while True:
            queue = _queue()
            for name in [name for name in waiting if name not in queue]:
                task = waiting.pop(name)
                sweep.ended(task, _last_words(task), "its job ended without a result")
            if not waiting:
                return
            running = sum(queue[name] != "PENDING" for name in waiting)
            sweep.show(f"{running} running, {len(waiting) - running} queued", running)
            # A cluster's controller is shared: ask less often as the sweep goes on.
            time.sleep(min(_LONGEST_PAUSE_S, 1 + (time.monotonic() - start_s) / 30))
