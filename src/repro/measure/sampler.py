"""Sample a process tree over time: the cheap counters at every tick, PSS within a CPU budget."""

import signal
import time
from collections.abc import Iterable

from repro.measure import gpu
from repro.measure.memory import read_memory, read_uss
from repro.measure.system import CoreTimes, available_bytes, dev_shm_used, kernel_counters
from repro.measure.thinning import Thinned
from repro.measure.tree import Counters, Tree
from repro.records import Memory, Process, Sample, Use

TICK_S = 0.1
_LIMIT = 400
_EACH = 64
# Page faults that could have copied 32 MiB, and the largest process that is cheap to read.
_FAULTS, _CHEAP_BYTES = 8192, 2 * 2**30
# CPU time for reading one process's USS: this much at once, and then this share of one core.
_USS_CREDIT_S, _USS_BUDGET = 0.1, 0.002
# Ended processes that are kept: the first so many, the last, and the last that were killed.
_ENDED = 50


def _total(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


class Sampler:
    """Call `tick()` every `TICK_S` or so. `budget` is the share of one core that PSS may take.

    With `chase_peaks`, PSS is also read whenever summed RSS and /dev/shm settle at a new high.
    The `template` that the root was forked from counts towards memory, since they share pages.
    """

    def __init__(
        self,
        root: int,
        origin_ns: int,
        *,
        template: int | None = None,
        budget: float = 0.03,
        chase_peaks: bool = True,
    ) -> None:
        self.tree, self.origin_ns = Tree(root), origin_ns
        self.samples = Thinned[Sample](_LIMIT)
        self.memory = Thinned[Memory](_LIMIT, lambda memory: memory.pss_bytes)
        self.processes = {root: Process(pid=root, role="main", start_s=0)}
        self.counters: dict[int, Counters] = {}
        # All that sampling took, and the part of it that went on PSS.
        self.cpu_s = self.memory_cpu_s = 0.0
        self._cores, self._prune_at = CoreTimes(root), 4 * _ENDED
        self._template = [template] if template else []
        for pid in self._template:
            self.processes[pid] = Process(pid=pid, role="template", start_s=0)
        self._budget, self._chase_peaks = budget, chase_peaks
        self._kernel_at_start, self._shm_at_start = kernel_counters() or {}, dev_shm_used() or 0
        self._due_s = self._uss_cpu_s = 0.0
        self._faults_at_uss: dict[int, int] = {}
        # Summed RSS plus /dev/shm: now, at the last PSS reading, and the most at any.
        self._rough = self._rough_at_reading = self._rough_high = 0

    def now_s(self) -> float:
        return (time.monotonic_ns() - self.origin_ns) / 1e9

    def tick(self, pinned: tuple[int | None, int | None] = (None, None)) -> None:
        began = time.thread_time()
        self._follow_processes()
        self.counters = self.tree.counters()
        for pid, one in self.counters.items():
            if one.killed_by and (process := self.processes[pid]).end_s is None:
                process.end_s = self.now_s()
                # A parent ends its workers with SIGTERM, and its probe tells of any other's.
                if one.killed_by != signal.SIGTERM:
                    process.signal = signal_name(one.killed_by)
        if any(one.rss_bytes for one in self.counters.values()):
            sample = self._sample(pinned)
            self._look_at_faults(sample)
            self.samples.append(sample)
            before = self._rough
            self._rough = sample.rss_sum_bytes + (sample.dev_shm_bytes or 0) - self._shm_at_start
            settled_high = self._rough_high * 1.01 < self._rough < before * 1.01
            if sample.t_s >= self._due_s or (self._chase_peaks and settled_high):
                self.read_memory()
        self.cpu_s += time.thread_time() - began

    def read_memory(self) -> None:
        began = time.thread_time()
        # Between vfork and exec a child is its parent's memory under another pid.
        distinct = {(c.virtual_bytes, c.rss_bytes): pid for pid, c in self.counters.items()}
        twins = len(distinct) < len(self.counters) and self._has_newborn()
        memory = read_memory([*self._template, *self.tree.members], self.now_s(), *self._template)
        # Shares change when a process comes or goes, so such a reading would not add up.
        if not self._follow_processes() and memory and not twins:
            self.memory.append(memory)
            self._rough_at_reading = self._rough
            self._rough_high = max(self._rough_high, self._rough)
        if self.memory.last is memory or not self._chase_peaks:
            self._due_s = self.now_s() + (time.thread_time() - began) / self._budget
        self.memory_cpu_s += time.thread_time() - began

    def _look_at_faults(self, sample: Sample) -> None:
        """Copy-on-write shows only in USS, and a worker may end between two readings of PSS."""
        known = self._faults_at_uss = {pid: self._faults_at_uss.get(pid, 0) for pid in sample.each}
        children = sample.each.keys() & self.tree.parents.keys()
        cheap = (pid for pid in children if self.counters[pid].rss_bytes < _CHEAP_BYTES)
        risen = {pid: (sample.each[pid].minor_faults or 0) - known[pid] for pid in cheap}
        affordable = self._uss_cpu_s < _USS_CREDIT_S + _USS_BUDGET * sample.t_s
        if affordable and max(risen.values(), default=0) >= _FAULTS:
            pid, began = max(risen, key=risen.__getitem__), time.thread_time()
            sample.each[pid].uss_bytes = read_uss(pid)
            known[pid] += risen[pid]
            cost_s = time.thread_time() - began
            self.memory_cpu_s += cost_s
            self._uss_cpu_s += cost_s

    def catch_up(self) -> None:
        """Read PSS at the next tick, if the tree has grown much since the last reading."""
        if self._rough > 1.5 * self._rough_at_reading:
            self._due_s = 0

    def unreclaimable_guess(self) -> int:
        """The last reading plus the growth since: cheap, and high rather than low."""
        last = self.memory.last
        return last.unreclaimable_bytes + self._rough - self._rough_at_reading if last else 0

    def _has_newborn(self) -> bool:
        return any(one.start_s > self.now_s() - TICK_S for one in self.processes.values())

    def _follow_processes(self) -> bool:
        before = set(self.tree.members)
        if not self.tree.refresh():
            return False
        now_s = self.now_s()
        for pid in self.tree.members.keys() - before:
            self.processes.pop(pid, None)  # The number has come round again.
            self.processes[pid] = Process(pid=pid, start_s=now_s, parent=self.tree.parents[pid])
        for pid in before - self.tree.members.keys():
            self.processes[pid].end_s = self.processes[pid].end_s or now_s
        if len(self.processes) > self._prune_at:
            self.prune()
        return True

    def prune(self) -> None:
        """Forget the ended processes that no kept reading mentions, but for a few."""
        every = list(self.processes)
        keep = {*every[:_ENDED], *every[-_ENDED:], *self.tree.members}
        keep.update([pid for pid in every if self.processes[pid].signal][-_ENDED:])
        keep.update(*(sample.each for sample in self.samples.items()))
        keep.update(*(memory.uss_bytes for memory in self.memory.items()))
        self.processes = {pid: self.processes[pid] for pid in every if pid in keep}
        self._prune_at = len(self.processes) * 3 // 2 + _ENDED

    def _each(self) -> dict[int, Use]:
        largest = sorted(self.counters.items(), key=lambda item: -item[1].rss_bytes)[:_EACH]
        return {pid: one.own for pid, one in largest if one.own and one.rss_bytes}

    def _sample(self, pinned: tuple[int | None, int | None]) -> Sample:
        every, kernel = self.counters.values(), kernel_counters()
        idle_s, busy_s = self._cores.totals()
        sample = Sample(
            t_s=self.now_s(),
            processes=len(every),
            threads=sum(one.threads for one in every),
            cpu_user_s=sum(one.user_s for one in every),
            cpu_system_s=sum(one.system_s for one in every),
            rss_sum_bytes=sum(one.rss_bytes for one in every),
            open_files=max(one.open_files for one in every),
            read_bytes=_total(one.read_bytes for one in every),
            minor_faults=_total(one.minor_faults for one in every),
            major_faults=_total(one.major_faults for one in every),
            available_bytes=available_bytes(),
            dev_shm_bytes=dev_shm_used(),
            kernel=kernel
            and {
                name: moved
                for name, value in kernel.items()
                if (moved := value - self._kernel_at_start.get(name, 0))
            },
            gpu_percent=gpu.utilisation(),
            pinned_bytes=pinned[0],
            pinned_active_bytes=pinned[1],
            idle_s=idle_s,
            busy_s=busy_s,
            each=self._each(),
        )
        # A child that dies unreaped takes its totals along, and totals never fall.
        for total in ("cpu_user_s", "cpu_system_s", "read_bytes", "minor_faults", "major_faults"):
            if before := getattr(self.samples.last, total, None):
                setattr(sample, total, max(before, getattr(sample, total) or 0))
        return sample
