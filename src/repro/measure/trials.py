"""Run pipelines under the measuring rules: each in a clean process, one at a time, interleaved."""

import contextlib
import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Self

import psutil

from repro.measure import carry
from repro.measure.collector import Collector
from repro.measure.hangs import Hang, require_room, way_out
from repro.measure.memory import named_segments
from repro.measure.pipeline import Pipeline
from repro.measure.sampler import TICK_S, Sampler, signal_name
from repro.measure.system import available_bytes
from repro.measure.template import Template
from repro.records import Comparison, Failure, Outcome, Trial, Variant

# How long the trainer gets to notice that its worker was killed. PyTorch looks every 5 s.
_GRACE_S = 10


def default_memory_cap() -> int:
    """What is available now, less a margin for growth between two looks."""
    available = available_bytes()
    return available - min(available // 5, 2 * 2**30)


class _Caps:
    """Decide when a trial has to be stopped."""

    def __init__(self, pipeline: Pipeline, sampler: Sampler, collector: Collector) -> None:
        self.pipeline, self.sampler, self.collector = pipeline, sampler, collector
        room = default_memory_cap()
        self._floor_bytes = (available_bytes() - room) * 3 // 4
        held = sampler.memory.last.unreclaimable_bytes if sampler.memory.last else 0
        self.memory_bytes = min(pipeline.memory_cap_bytes or room + held, room + held)
        self.reached: Outcome | None = None
        self._stop_s = pipeline.time_cap_s or float("inf")

    def stop(self) -> bool:
        if available_bytes() < self._floor_bytes:
            self.reached = "memory cap"
            return True
        if not self.reached and self._over_memory():
            self.reached = "memory cap"
            if not (self.pipeline.kill_worker_at_cap and self._kill_largest_worker()):
                return True
            self._stop_s = self.sampler.now_s() + _GRACE_S
        if self.sampler.now_s() > self._stop_s:
            self.reached = self.reached or "time cap"
            return True
        return False

    def _over_memory(self) -> bool:
        if self.sampler.unreclaimable_guess() <= self.memory_bytes:
            return False
        self.sampler.read_memory()
        last = self.sampler.memory.last
        return bool(last and last.unreclaimable_bytes > self.memory_bytes)

    def _kill_largest_worker(self) -> bool:
        counters = self.sampler.counters
        workers = self.collector.workers & counters.keys() & self.sampler.tree.members.keys()
        if workers:
            with contextlib.suppress(psutil.Error):
                largest = max(workers, key=lambda pid: counters[pid].rss_bytes)
                self.sampler.tree.members[largest].kill()
        return bool(workers)


def _is_alive(sampler: Sampler, pid: int) -> bool:
    with contextlib.suppress(psutil.Error, KeyError):
        return sampler.tree.members[pid].status() != psutil.STATUS_ZOMBIE
    return False


def _await_exit(sampler: Sampler) -> None:
    """A dying worker still shares the template's pages, and would lower the next trial's PSS."""
    deadline_s = time.monotonic() + _GRACE_S
    for process in sampler.tree.members.values():
        with contextlib.suppress(psutil.Error):
            while time.monotonic() < deadline_s and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                time.sleep(0.005)


def _conclude(
    trial: Trial, done: bool, cap: Outcome | None, hung: bool, exit_code: int | None
) -> None:
    if cap:
        trial.outcome = cap
    elif hung and not done:
        trial.outcome, trial.failure = "failed", trial.failure or Failure(kind="hang")
    elif not done:
        killer = signal_name(-exit_code) if exit_code and exit_code < 0 else None
        trial.outcome, trial.failure = "killed", Failure(kind="process died", signal=killer)
    elif trial.failure:
        missing = trial.failure.kind in ("ImportError", "ModuleNotFoundError")
        trial.outcome = "not run" if missing else "failed"


class Bench:
    """Owns the template processes. Use it in a `with` block, or call `close()`."""

    def __init__(self) -> None:
        self._templates: dict[frozenset[tuple[str, str]], Template] = {}
        # The last trial's traceback, for the terminal: it may name a patient.
        self.traceback = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        while self._templates:
            self._templates.popitem()[1].close()

    def template(self, env: dict[str, str]) -> Template:
        key = frozenset(env.items())
        if key in self._templates and self._templates[key].process.poll() is not None:
            self._templates.pop(key).close()
        if key not in self._templates:
            self._templates[key] = Template(env)
        return self._templates[key]

    def measure(self, pipeline: Pipeline, seed: int = 0, into: list[Trial] | None = None) -> Trial:
        """One trial. It is added to `into` even when interrupted, so that its curves are kept."""
        method = pipeline.start_method or multiprocessing.get_start_method(allow_none=True)
        pipeline = replace(pipeline, start_method=method)
        packed, template = carry.pack(pipeline), self.template(pipeline.env)
        scratch = tempfile.TemporaryDirectory(prefix="repro-", ignore_cleanup_errors=True)
        with scratch as folder, self._closed_on_error():
            pid = template.fork(packed, seed, Path(folder))
            return self._follow(template, pid, pipeline, Path(folder), into)

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # An interrupt can leave half an exchange in a template's pipe.
            self.close()
            raise

    def _follow(
        self,
        template: Template,
        pid: int,
        pipeline: Pipeline,
        folder: Path,
        into: list[Trial] | None,
    ) -> Trial:
        origin_ns = time.monotonic_ns()
        sampler = Sampler(pid, origin_ns, template=template.process.pid, budget=0.05)
        collector = Collector(folder, origin_ns)
        sampler.tick()
        caps, hang = _Caps(pipeline, sampler, collector), Hang(sampler, folder, template.output)
        try:
            template.go()
            while not (
                collector.done or not _is_alive(sampler, pid) or caps.stop() or hang.check()
            ):
                time.sleep(TICK_S)
                require_room(folder)
                collector.poll()
                sampler.tick(collector.pinned)
            if collector.done:
                sampler.read_memory()
        except KeyboardInterrupt:
            caps.reached = "interrupted"
            raise
        finally:
            sampler.tree.kill()
            exit_code = template.end_trial()
            trial = collector.trial(sampler)
            collector.close()
            _await_exit(sampler)
            for segment in named_segments(sampler.processes):
                segment.unlink(missing_ok=True)
            trial.memory_cap_bytes = caps.memory_bytes
            _conclude(trial, collector.done, caps.reached, hang.found, exit_code)
            self.traceback = collector.traceback
            if trial.outcome in ("failed", "killed"):
                details = collector.traceback or template.output()
                advice = way_out(details + template.output())
                self.traceback = "\n".join(filter(None, [details.rstrip(), advice]))
            if into is not None:
                into.append(trial)
        return trial

    def interleave(
        self, pipelines: Mapping[str, Pipeline], comparison: Comparison, repeats: int
    ) -> Iterator[Variant]:
        """Bring these variants of `comparison` up to `repeats`, yielding one after each trial.

        Every other round runs backwards, so that a drifting machine favours no variant. One that
        did not finish is not tried again.
        """
        for name, pipeline in pipelines.items():
            step = pipeline.step
            described = step.__name__ if hasattr(step, "__name__") else str(step)
            if all(variant.name != name for variant in comparison.variants):
                comparison.variants.append(Variant(name=name, step=described))
            self.template(pipeline.env).preload()
        with self._closed_on_error():
            for template in self._templates.values():
                template.wait()
        for repeat in range(repeats):
            for name in list(pipelines)[:: -1 if repeat % 2 else 1]:
                variant = comparison[name]
                if len(variant.finished) == len(variant.trials) == repeat:
                    self.measure(pipelines[name], repeat, variant.trials)
                    yield variant

    def compare(self, pipelines: Mapping[str, Pipeline], repeats: int = 3) -> Comparison:
        comparison = Comparison(title="", variants=[])
        for _ in self.interleave(pipelines, comparison, repeats):
            pass
        return comparison
