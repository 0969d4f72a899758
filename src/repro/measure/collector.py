"""Read the probe's events as they come, and fold them into records."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from repro.measure.event_file import EventFile
from repro.measure.sampler import Sampler, signal_name
from repro.measure.thinning import Recent
from repro.measure.track import Track, add_stages, count
from repro.records import Failure, Fetch, Loader, Process, Stage, Trial

_LOADERS, _STRANGERS, _HELD = 48, 256, 1000
_Work = Callable[[Track | None], None]


class Collector:
    """Call `poll()` now and then, and `trial()` for the record so far.

    An event of kind `name` goes to the method `_on_name`, with its process's pid first.
    """

    def __init__(self, folder: Path, origin_ns: int) -> None:
        self._events, self._origin_ns = EventFile(folder), origin_ns
        self._trial = Trial()
        self._tracks: dict[tuple[int, int], Track] = {}
        self._track_of_worker = Recent[Track]()
        # A worker's first events can come before its loader has named it.
        self._unclaimed: dict[int, list[_Work]] = {}
        self._facts = Recent[dict[str, Any]]()
        self._exits = Recent[tuple[float, int]](50)
        self._stacks = Recent[list[str]](256)
        self._crashes = Recent[Failure](50)
        self._pinned = Recent[tuple[int, int | None]](64)
        # By pid: the probe's thread, the main thread, and the descriptor for a dump of stacks.
        self.monitors = Recent[tuple[int, int, int]](1024)
        self.done = self.attached = False
        # The version of the Python that ran a loader.
        self.python = ""
        # For the terminal only: it may name a patient.
        self.traceback = ""

    @property
    def pinned(self) -> tuple[int | None, int | None]:
        """Bytes in the pinned pools, and bytes of them in use."""
        pools = self._pinned.values()
        if not pools:
            return None, None
        return sum(pool[0] for pool in pools), sum(pool[1] or 0 for pool in pools)

    @property
    def workers(self) -> set[int]:
        return set(self._track_of_worker)

    @property
    def crash(self) -> Failure | None:
        """The uncaught exception of the first process with a loader to have one, or the last."""
        trainers = {pid for pid, _ in self._tracks}
        first = (failure for pid, failure in self._crashes.items() if pid in trainers)
        return next(first, next(reversed(self._crashes.values()), None))

    @property
    def has_begun(self) -> bool:
        return any(track.epoch_count for track in self._tracks.values())

    @property
    def silent(self) -> set[int]:
        """The processes with a probe's thread that have given no stack since their last batch."""
        return self.monitors.keys() - self._stacks.keys()

    def stuck(self, pid: int, frames: list[str], waiting_since_s: float | None) -> None:
        """Take the word of another for a process that can't speak."""
        self._stacks[pid] = frames
        own = [t for (owner, _), t in self._tracks.items() if owner == pid and not t.loader.inner]
        if own and waiting_since_s is not None:
            loader = max(own, key=lambda track: track.epoch.start_s).loader
            loader.waiting_since_s, loader.waiting_s = waiting_since_s, None

    def poll(self) -> None:
        for line in self._events.lines():
            try:
                pid, events = json.loads(line)
            except ValueError:  # A full disk or a kill can cut a line short.
                continue
            for kind, *fields in events:
                getattr(self, f"_on_{kind}")(pid, *fields)

    def close(self) -> None:
        self._events.close()

    def trial(self, sampler: Sampler, running: bool = False) -> Trial:
        self.poll()
        if not running:
            for pid in list(self._unclaimed):
                self._claim(pid, None)
        now_s = sampler.now_s()
        loaders = [
            track.record(now_s, self._tracks.get((pid, track.loader.parent)))  # type: ignore[arg-type]
            for (pid, _), track in self._tracks.items()
        ]
        return self._trial.model_copy(
            update={
                "duration_s": now_s,
                "loaders": loaders,
                "processes": self._processes(sampler, loaders),
                "samples": sampler.samples.items(),
                "memory": sampler.memory.items(),
                "sampler_cpu_s": sampler.cpu_s,
                "stacks": self._stalled_stacks(sampler),
            }
        )

    def _describe(self, sampler: Sampler) -> None:
        """Copy to the sampler's processes what they and their parents have said of them."""
        for pid, (t_s, code) in self._exits.items():
            # One that lived for less than a tick was never sampled.
            process = sampler.processes.setdefault(pid, Process(pid=pid, start_s=t_s, end_s=t_s))
            if process.start_s < t_s + 1:
                process.signal = signal_name(-code) if code < 0 else None
                process.exit_code = code if code > 0 else None
        for pid, process in sampler.processes.items():
            if (facts := self._facts.get(pid)) is not None:
                vars(process).update(facts)
            if track := self._track_of_worker.get(pid):
                process.role, process.rank = "worker", track.loader.rank
                process.loader = track.loader.pid, track.loader.number

    def _processes(self, sampler: Sampler, loaders: list[Loader]) -> list[Process]:
        self._describe(sampler)
        for loader in loaders:
            if (process := sampler.processes.get(loader.pid)) and process.role != "worker":
                process.role, process.rank = "main", loader.rank
        return [process.model_copy() for process in sampler.processes.values()]

    def _stalled_stacks(self, sampler: Sampler) -> dict[int, list[str]]:
        stalled = [t.loader for t in self._tracks.values() if t.loader.waiting_since_s is not None]
        if not stalled:
            return {}
        since_s = max(loader.waiting_since_s or 0 for loader in stalled)
        is_open = any(loader.waiting_s is None for loader in stalled)
        return {
            pid: frames
            for pid, frames in (self._stacks if is_open else self._trial.stacks).items()
            if (process := sampler.processes.get(pid)) and (process.end_s or since_s) >= since_s
        }

    def _s(self, t_ns: int) -> float:
        return (t_ns - self._origin_ns) / 1e9

    def _track(self, pid: int, number: int) -> Track:
        if (pid, number) not in self._tracks:
            if len(self._tracks) >= _LOADERS:
                older = list(self._tracks)[: -_LOADERS // 4]
                del self._tracks[min(older, key=lambda key: self._tracks[key].weight_s)]
                self._trial.loaders_left_out += 1
            self._tracks[pid, number] = Track(pid, number)
        return self._tracks[pid, number]

    def _claim(self, pid: int, track: Track | None) -> None:
        for work in self._unclaimed.pop(pid, []):
            work(track)

    def _file(self, pid: int, number: int | None, work: _Work) -> None:
        """Do `work` on the track that it belongs to, as soon as that is known."""
        if number is not None:
            work(self._track(pid, number))
        elif track := self._track_of_worker.get(pid):
            self._track_of_worker.move_to_end(pid)
            work(track)
        else:
            self._unclaimed.setdefault(pid, []).append(work)
            if len(self._unclaimed[pid]) > _HELD:
                self._claim(pid, None)
            elif len(self._unclaimed) > _STRANGERS:
                self._claim(next(iter(self._unclaimed)), None)

    def _moved_on(self, pid: int) -> None:
        self._stacks.pop(pid, None)
        if pid in self.monitors:
            self.monitors.move_to_end(pid)

    def _on_stages(self, pid: int, number: int | None, stages: Any) -> None:
        def work(track: Track | None) -> None:
            add_stages(track.loader.stages if track else self._trial.stages, stages)

        self._file(pid, number, work)

    def _on_fetch(self, pid: int, number: int | None, *fields: Any) -> None:
        start_ns, end_ns, cpu_ns, items, stages, first, closer, spots = fields
        fetch = Fetch(
            pid=pid,
            start_s=self._s(start_ns),
            wall_s=(end_ns - start_ns) / 1e9,
            cpu_s=cpu_ns / 1e9,
            items=items,
            first=first,
        )
        if closer:
            own_ns, queued_ns, fetch.preemptions, fetch.read_bytes, fetch.allocated_bytes = closer
            fetch.own_cpu_s, fetch.queued_s = own_ns / 1e9, queued_ns and queued_ns / 1e9

        def work(track: Track | None) -> None:
            add_stages(track.loader.stages if track else self._trial.stages, stages)
            if track:
                track.add_fetch(fetch, spots)

        self._moved_on(pid)
        self._file(pid, number, work)

    def _on_draws(self, pid: int, number: int | None, start_ns: int, moved: Any) -> None:
        start_s = self._s(start_ns)
        self._file(pid, number, lambda t: t.add_draws(pid, start_s, moved) if t else None)

    def _on_refill(self, pid: int, number: int | None, wall_ns: int, cpu_ns: int) -> None:
        def work(track: Track | None) -> None:
            if track:
                track.loader.refills = track.loader.refills or Stage()
                count(track.loader.refills, 1, wall_ns, cpu_ns)

        self._file(pid, number, work)

    def _on_settings(self, pid: int, number: int, settings: Any) -> None:
        self._track(pid, number).update(settings or {})

    def _on_workers(self, pid: int, number: int, workers: list[int] | None) -> None:
        for worker in workers or ():
            self._track_of_worker[worker] = self._track(pid, number)
            self._claim(worker, self._track(pid, number))

    def _asked(self, asked: Track, t_s: float) -> None:
        pid, number = asked.loader.pid, asked.loader.number
        for (owner, _), track in () if asked.loader.inner else self._tracks.items():
            if owner == pid and track is not asked and track.is_stepping and not track.loader.inner:
                track.other_asked(number, t_s)

    def _on_epoch(self, pid: int, number: int, *fields: Any) -> None:
        track = self._track(pid, number)
        start_ns, end_ns, workers, track.endless = fields
        self._asked(track, self._s(start_ns))
        track.begin_epoch(self._s(start_ns), (end_ns - start_ns) / 1e9)
        self._on_workers(pid, number, workers)

    def _on_batch(self, pid: int, number: int, *fields: Any) -> None:
        asked_ns, got_ns, samples, cpu_ns, trained = fields
        track, asked_s = self._track(pid, number), self._s(asked_ns)
        self._asked(track, asked_s)
        cpu_s = [each / 1e9 for each in cpu_ns]
        track.add_batch(asked_s, self._s(got_ns), samples or 1, cpu_s, trained)
        self._moved_on(pid)

    def _on_end(self, pid: int, number: int, asked_ns: int, got_ns: int, exhausted: bool) -> None:
        track, wait_s = self._track(pid, number), (got_ns - asked_ns) / 1e9
        track.end_step(self._s(asked_ns))
        if exhausted:
            track.epoch.end_wait_s += wait_s
            track.epoch.wait_s += wait_s
            track.loader.waiting_since_s = track.loader.waiting_s = None
        else:
            track.loader.waiting_since_s, track.loader.waiting_s = self._s(asked_ns), wait_s
            self._trial.stacks = dict(self._stacks)

    def _on_waiting(self, pid: int, number: int, asked_ns: int) -> None:
        track, asked_s = self._track(pid, number), self._s(asked_ns)
        last, loader = track.batches.last, track.loader
        # It comes from another thread, and so may come just after the wait has ended.
        if loader.waiting_since_s != asked_s and not (last and last.start_s >= asked_s - 1e-6):
            loader.waiting_since_s, loader.waiting_s = asked_s, None

    def _on_stack(self, pid: int, frames: list[str]) -> None:
        self._stacks[pid] = frames

    def _on_monitor(self, pid: int, thread: int, main: int, descriptor: int) -> None:
        self.monitors[pid] = thread, main, descriptor

    def _on_process(self, pid: int, facts: dict[str, Any]) -> None:
        self._facts[pid] = facts

    def _on_exit(self, pid: int, child: int, t_ns: int, code: int) -> None:
        self._exits[child] = self._s(t_ns), code

    def _on_pinned(self, pid: int, t_ns: int, pool_bytes: int, active_bytes: int | None) -> None:
        self._pinned[pid] = pool_bytes, active_bytes

    def _on_attached(self, pid: int) -> None:
        self.attached = True

    def _on_python(self, pid: int, version: str) -> None:
        self.python = version

    def _on_setup(self, pid: int, duration_ns: int) -> None:
        self._trial.setup_s = duration_ns / 1e9

    def _on_note(self, pid: int, values: dict[str, Any]) -> None:
        self._trial.notes.update(values)

    def _on_versions(self, pid: int, versions: dict[str, str]) -> None:
        self._trial.versions.update(versions)

    def _on_failure(self, pid: int, failure: dict[str, Any], traceback: str) -> None:
        self._trial.failure, self.traceback = Failure(**failure), traceback

    def _on_crash(self, pid: int, failure: dict[str, Any]) -> None:
        self._crashes[pid] = Failure(**failure)

    def _on_done(self, pid: int, t_ns: int) -> None:
        self.done = True
        for track in self._tracks.values():
            track.end_step(self._s(t_ns))
