"""Read the probe's events as they come, and fold them into records."""

import contextlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

from repro.measure.sampler import Sampler
from repro.measure.thinning import Thinned
from repro.probe.events import FILE_NAME
from repro.records import Batch, Epoch, Failure, Fetch, Loader, Stage, Trial

_ROTATE_BYTES = 4 * 2**20
_LIMIT = 1000


class _EventFile:
    """The lines of a file that others append to, kept from growing by unlinking it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._file: BinaryIO | None = None
        # A writer may have opened the old file just before it was unlinked.
        self._old: BinaryIO | None = None

    def lines(self) -> list[bytes]:
        found = self._read(self._old)
        if not self._file and self._path.exists():
            self._file = self._path.open("rb")
        found += self._read(self._file)
        if self._file and self._file.tell() > _ROTATE_BYTES:
            self._path.unlink()
            if self._old:
                self._old.close()
            self._old, self._file = self._file, None
        return found

    @staticmethod
    def _read(file: BinaryIO | None) -> list[bytes]:
        lines = file.readlines() if file else []
        if file and lines and not lines[-1].endswith(b"\n"):
            file.seek(-len(lines.pop()), 1)
        return lines

    def close(self) -> None:
        for file in filter(None, (self._file, self._old)):
            file.close()


def _add(totals: dict[str, Stage], stages: dict[str, list[int]]) -> None:
    for name, (calls, wall_ns, cpu_ns) in stages.items():
        _count(totals.get(name) or totals.setdefault(name, Stage()), calls, wall_ns, cpu_ns)


def _count(stage: Stage, calls: int, wall_ns: int, cpu_ns: int) -> None:
    stage.calls += calls
    stage.wall_s += wall_ns / 1e9
    stage.cpu_s += cpu_ns / 1e9


class _Track:
    """One loader's record in the making."""

    def __init__(self, pid: int, number: int) -> None:
        self.loader = Loader(pid=pid, number=number)
        self.epochs = Thinned[Epoch](_LIMIT)
        self.batches = Thinned[Batch](_LIMIT)
        self.fetches = Thinned[Fetch](_LIMIT)
        self.epoch = Epoch(start_s=0)
        self.epoch_count = 0
        self.stepping_since_s: float | None = None

    def end_step(self, t_s: float) -> None:
        if self.stepping_since_s is not None and (batch := self.batches.last):
            batch.step_s = max(0, t_s - self.stepping_since_s)
            self.epoch.step_s += batch.step_s
        self.stepping_since_s = None

    def add_batch(self, asked_s: float, got_s: float, samples: int) -> None:
        self.end_step(asked_s)
        epoch, wait_s = self.epoch, got_s - asked_s
        if not epoch.batches:
            # Starting the workers is part of the wait for the first batch.
            epoch.first_wait_s = wait_s = epoch.first_wait_s + wait_s
            epoch.start_s = got_s - wait_s
            self.epochs.append(epoch)
            self.epoch_count += 1
        batch = Batch(
            epoch=self.epoch_count - 1, index=epoch.batches, start_s=got_s - wait_s, wait_s=wait_s
        )
        self.batches.append(batch)
        epoch.batches += 1
        epoch.samples += samples
        epoch.wait_s += wait_s
        self.stepping_since_s = got_s

    def record(self) -> Loader:
        series = {name: getattr(self, name).items() for name in ("epochs", "batches", "fetches")}
        return self.loader.model_copy(update=series)


class Collector:
    """Call `poll()` now and then, and `trial()` for the record so far.

    An event of kind `name` goes to the method `_on_name`, with its process's pid first.
    """

    def __init__(self, folder: Path, origin_ns: int) -> None:
        self._events, self._origin_ns = _EventFile(folder), origin_ns
        self._trial = Trial()
        self._tracks: dict[tuple[int, int], _Track] = {}
        self._track_of_worker: dict[int, _Track] = {}
        # A worker's first events can come before its loader has named it.
        self._unclaimed: dict[int, list[list[Any]]] = defaultdict(list)
        self._threads: dict[int, dict[str, int]] = {}
        self._pinned: dict[int, tuple[int, int | None]] = {}
        self.done = False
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

    def poll(self) -> None:
        for line in self._events.lines():
            # A full disk or a kill can cut a line short.
            with contextlib.suppress(json.JSONDecodeError):
                pid, events = json.loads(line)
                for kind, *fields in events:
                    getattr(self, f"_on_{kind}")(pid, *fields)

    def close(self) -> None:
        self._events.close()

    def trial(self, sampler: Sampler) -> Trial:
        self.poll()
        for pid in list(self._unclaimed):
            self._claim(pid, None)
        for pid, process in sampler.processes.items():
            process.threads = self._threads.get(pid, {})
            if pid in self._track_of_worker:
                process.role = "worker"
        return self._trial.model_copy(
            update={
                "duration_s": sampler.now_s(),
                "loaders": [track.record() for track in self._tracks.values()],
                "processes": list(sampler.processes.values()),
                "samples": sampler.samples.items(),
                "memory": sampler.memory.items(),
                "sampler_cpu_s": sampler.cpu_s,
            }
        )

    def _s(self, t_ns: int) -> float:
        return (t_ns - self._origin_ns) / 1e9

    def _track(self, pid: int, number: int) -> _Track:
        if (pid, number) not in self._tracks:
            self._tracks[pid, number] = _Track(pid, number)
        return self._tracks[pid, number]

    def _claim(self, pid: int, track: _Track | None) -> None:
        for stages, fetch in self._unclaimed.pop(pid, []):
            self._file_work(track, stages, fetch)

    def _file_work(self, track: _Track | None, stages: Any, fetch: Fetch | None) -> None:
        _add(track.loader.stages if track else self._trial.stages, stages)
        if track and fetch:
            track.fetches.append(fetch)
            _count(track.loader.fetched, 1, int(fetch.wall_s * 1e9), int(fetch.cpu_s * 1e9))

    def _on_stages(
        self, pid: int, number: int | None, stages: Any, fetch: Fetch | None = None
    ) -> None:
        track = self._track_of_worker.get(pid) if number is None else self._track(pid, number)
        if track:
            self._file_work(track, stages, fetch)
        else:
            self._unclaimed[pid].append([stages, fetch])
            if len(self._unclaimed[pid]) > _LIMIT:
                self._claim(pid, None)

    def _on_fetch(
        self,
        pid: int,
        number: int | None,
        start_ns: int,
        end_ns: int,
        cpu_ns: int,
        items: list[int],
        stages: Any,
    ) -> None:
        wall_s = (end_ns - start_ns) / 1e9
        fetch = Fetch(
            pid=pid, start_s=self._s(start_ns), wall_s=wall_s, cpu_s=cpu_ns / 1e9, items=items
        )
        self._on_stages(pid, number, stages, fetch)

    def _on_loader(
        self, pid: int, number: int, parent: int | None, inner: bool, settings: Any
    ) -> None:
        loader = self._track(pid, number).loader
        loader.parent, loader.inner = parent, inner
        self._on_settings(pid, number, settings)

    def _on_settings(self, pid: int, number: int, settings: Any) -> None:
        track = self._track(pid, number)
        # Another library's loader may mean something else by these names.
        with contextlib.suppress(ValueError):
            track.loader = Loader.model_validate({**dict(track.loader), **(settings or {})})

    def _on_workers(self, pid: int, number: int, workers: list[int] | None) -> None:
        for worker in workers or ():
            self._track_of_worker[worker] = self._track(pid, number)
            self._claim(worker, self._track(pid, number))

    def _on_epoch(
        self, pid: int, number: int, start_ns: int, end_ns: int, workers: list[int] | None
    ) -> None:
        track = self._track(pid, number)
        # Lightning never asks past the last batch, so its last step ends here.
        track.end_step(self._s(start_ns))
        track.epoch = Epoch(start_s=self._s(start_ns), first_wait_s=(end_ns - start_ns) / 1e9)
        self._on_workers(pid, number, workers)

    def _on_batch(
        self, pid: int, number: int, asked_ns: int, got_ns: int, samples: int | None
    ) -> None:
        self._track(pid, number).add_batch(self._s(asked_ns), self._s(got_ns), samples or 1)

    def _on_end(self, pid: int, number: int, asked_ns: int, got_ns: int) -> None:
        track = self._track(pid, number)
        track.end_step(self._s(asked_ns))
        track.epoch.end_wait_s += (got_ns - asked_ns) / 1e9
        track.epoch.wait_s += (got_ns - asked_ns) / 1e9

    def _on_size(self, pid: int, number: int, size_bytes: int | None) -> None:
        self._track(pid, number).loader.batch_bytes = size_bytes

    def _on_threads(self, pid: int, threads: dict[str, int]) -> None:
        self._threads[pid] = threads

    def _on_pinned(self, pid: int, t_ns: int, pool_bytes: int, active_bytes: int | None) -> None:
        self._pinned[pid] = pool_bytes, active_bytes

    def _on_setup(self, pid: int, duration_ns: int) -> None:
        self._trial.setup_s = duration_ns / 1e9

    def _on_note(self, pid: int, values: dict[str, Any]) -> None:
        self._trial.notes.update(values)

    def _on_versions(self, pid: int, versions: dict[str, str]) -> None:
        self._trial.versions.update(versions)

    def _on_failure(self, pid: int, failure: dict[str, Any], traceback: str) -> None:
        self._trial.failure, self.traceback = Failure(**failure), traceback

    def _on_done(self, pid: int, t_ns: int) -> None:
        self.done = True
        for track in self._tracks.values():
            track.end_step(self._s(t_ns))
