"""A sweep's folder, which survives a kill, and the running of its points on this machine.

The folder holds only what is safe to post. What is not (Slurm's logs and pickles), and the note of
which folder an unfinished sweep is filling, lie beside it in `.sweeps/`, under a digest of all that
its measurements depend on. A point enters the folder by a rename, once it has ended.
"""

import contextlib
import hashlib
import shutil
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from repro.analysis.across.matching import leads, match
from repro.analysis.across.sweep import sides_of, sweep_result, tidy
from repro.errors import InputError
from repro.measure.environment import environment
from repro.probe.facts import LIBRARIES
from repro.records import Result, load_result
from repro.report.folder import csv_text, new_folder, now, save_result, write_run, write_whole
from repro.runner.cases import Notebook
from repro.runner.grid import Grid, Point
from repro.runner.releases import Tell, installed_version, release_environment
from repro.runner.run import Progress, run_notebook


@dataclass(frozen=True)
class Task:
    """All that one point needs, here or on another machine that sees the same files."""

    notebook: Notebook
    point: Point
    env: Mapping[str, str]
    work: Path
    folder: Path

    def run(self, progress: Progress = lambda done, total, heading: None) -> str:
        """Returns why it is not complete, for the terminal, or nothing."""
        try:
            run = run_notebook(self.notebook, self.point.values, self.work, progress, self.env)
        except InputError as error:
            return str(error)
        shutil.rmtree(self.folder, ignore_errors=True)
        run.folder.rename(self.folder)
        if run.result.status == "interrupted":
            raise KeyboardInterrupt
        return run.error


@dataclass
class Sweep:
    grid: Grid
    folder: Path
    private: Path
    tell: Tell
    progress: Progress = lambda done, total, heading: None
    # The start of the title of the comparison that the report is to lead with.
    lead: str = ""
    # Why a point has no result, in words that are safe to post.
    _reasons: dict[int, str] = field(default_factory=dict)
    _took_s: list[float] = field(default_factory=list)

    def _folder_of(self, point: Point) -> Path:
        return self.folder / "points" / str(point.number)

    def result_of(self, point: Point) -> Result | None:
        with contextlib.suppress(InputError):
            return load_result(self._folder_of(point))
        return None

    def _note_if_complete(self, point: Point) -> bool:
        result = self.result_of(point)
        if result and result.status == "complete":
            self._took_s.append(result.duration_s)
            return True
        return False

    def missing(self) -> list[Task]:
        """Install every release first, so that no install disturbs a measurement."""
        points = [point for point in self.grid.points if not self._note_if_complete(point)]
        if self._took_s:
            self.tell(
                f"Going on with {self.folder}: {len(self._took_s)} of {len(self.grid.points)} "
                "points are done. --fresh starts again."
            )
        envs, tasks = {}, []
        for releases in dict.fromkeys(tuple(point.releases) for point in points):
            try:
                envs[releases] = release_environment(releases, self.tell)
            except InputError as error:
                self.tell(f"repro: {error}")
        for point in points:
            if (env := envs.get(tuple(point.releases))) is None:
                self._reasons[point.number] = "a release could not be installed"
            else:
                work = self.private / str(point.number)
                tasks.append(Task(self.grid.notebook, point, env, work, self._folder_of(point)))
        return tasks

    def ended(self, task: Task, error: str, reason: str) -> None:
        """`reason` is what the report says if the point left no result."""
        if not self._note_if_complete(task.point):
            self._reasons[task.point.number] = reason
            self.tell(f"repro: {task.point.label} failed: {error}")

    def show(self, doing: str, at_once: int = 1) -> None:
        total, done = len(self.grid.points), len(self._took_s) + len(self._reasons)
        left = "time left is known after one point"
        if self._took_s:
            left_s = statistics.mean(self._took_s) * (total - done) / max(1, at_once)
            left = (
                f"about {left_s / 60:.0f} min left" if left_s > 90 else f"about {left_s:.0f} s left"
            )
        self.progress(done, total, f"{doing} ({left})")

    def blank(self) -> Result:
        case, names = self.grid.notebook.case, " and ".join(axis.name for axis in self.grid.axes)
        update = {"name": f"{case.name}-sweep", "title": f"Sweep over {names}: {case.title}"}
        return Result(
            case=case.model_copy(update=update),
            started=now(),
            environment=environment(),
            rerun=self.grid.command,
        )

    def write(self, interrupted: bool) -> Result:
        def ending(point: Point, result: Result | None) -> str:
            if not result:
                return self._reasons.get(point.number, "not started")
            return f"{result.status}: {result.failure.kind}" if result.failure else result.status

        points, axes = self.grid.points, self.grid.axes
        results = [self.result_of(point) for point in points]
        sides, libraries = sides_of(axes, results), [one.name for one in points[0].releases]
        endings = list(map(ending, points, results))
        result = sweep_result(self.blank(), axes, sides, endings, libraries, self.lead)
        titles = [group.title for group in match(sides)]
        if self.lead and titles and not any(leads(self.lead, title) for title in titles):
            self.tell(f"repro: --lead {self.lead!r} starts none of: {'; '.join(titles)}")
        result.started = min(one.started for one in (result, *results) if one)
        if interrupted:
            result.status, result.failure = "interrupted", None
        write_whole(self.folder / "measurements.csv", csv_text(tidy(sides)))
        # The points were scrubbed when they were written, and the grid's labels name no path.
        return write_run(self.folder, result)


Executor = Callable[[Sweep, Sequence[Task]], None]


def run_here(sweep: Sweep, tasks: Sequence[Task]) -> None:
    for task in tasks:
        sweep.show(task.point.label)
        sweep.ended(task, task.run(), "its parameters were refused")


def _digest(grid: Grid, place: object) -> str:
    """`place` tells the machines that would run the points from others."""
    versions = [installed_version(name) for name in (*LIBRARIES, "loader-repro")]
    facts = (grid.points, place, versions, environment().variables, Path.cwd())
    return hashlib.sha256(grid.notebook.path.read_bytes() + repr(facts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def opened(grid: Grid, out: Path, place: object, fresh: bool, tell: Tell) -> Iterator[Sweep]:
    """The unfinished sweep of this grid in `out`, or else a new one. One process holds it."""
    private = out.absolute() / ".sweeps" / _digest(grid, place)
    try:
        private.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(private.with_suffix(".lock")).acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"the same sweep is running already in {out}") from error
    except OSError as error:
        raise InputError(
            f"can't write in {out}: {error.strerror}. Choose another with --out"
        ) from error
    with lock:
        note = private / "folder"
        folder = out.absolute() / note.read_text() if note.exists() else None
        if fresh or not folder or not folder.is_dir():
            folder = new_folder(out, f"{grid.notebook.case.name}-sweep")
            write_whole(note, folder.name)
        (folder / "points").mkdir(exist_ok=True)
        sweep = Sweep(grid, folder, private, tell)
        # An earlier attempt's report would be out of date as soon as a point ends.
        for stale in filter(Path.is_file, folder.iterdir()):
            stale.unlink()
        save_result(folder, sweep.blank())
        yield sweep


def run_sweep(sweep: Sweep, execute: Executor) -> Result:
    """After Ctrl-C the report is written, and is returned with the status "interrupted"."""
    try:
        execute(sweep, sweep.missing())
    except KeyboardInterrupt:
        return sweep.write(interrupted=True)
    result = sweep.write(interrupted=False)
    if result.status == "complete":
        # The same command now measures again, into a new folder.
        shutil.rmtree(sweep.private, ignore_errors=True)
    return result
