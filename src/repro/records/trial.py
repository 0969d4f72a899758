"""What was measured in one process tree. Times count from its start; None means not available."""

from typing import Literal

from repro.records.base import Record, Seconds, Text, Value

Outcome = Literal[
    "finished", "failed", "killed", "memory cap", "time cap", "not run", "interrupted"
]


class Stage(Record):
    """Totals for one transform or other named step, leaving out the stages inside it."""

    calls: int = 0
    wall_s: Seconds = 0
    cpu_s: Seconds = 0


class Batch(Record):
    """The consumer asked at `start_s`, waited, then was busy for `step_s` until it asked again."""

    epoch: int
    index: int
    start_s: Seconds
    wait_s: Seconds
    step_s: Seconds = 0


class Fetch(Record):
    """One batch being made, by a worker or by the consumer itself."""

    pid: int
    start_s: Seconds
    wall_s: Seconds
    cpu_s: Seconds
    items: list[int] = []


class Epoch(Record):
    """`wait_s` includes `first_wait_s` (with the workers' start) and `end_wait_s` (their end)."""

    start_s: Seconds
    batches: int = 0
    samples: int = 0
    first_wait_s: Seconds = 0
    end_wait_s: Seconds = 0
    wait_s: Seconds = 0
    step_s: Seconds = 0

    @property
    def duration_s(self) -> float:
        return self.wait_s + self.step_s


class Loader(Record):
    """One loader. Totals are exact; in a long run `batches` and `fetches` are thinned."""

    pid: int
    number: int
    # An inner loader feeds another (`parent`, if known), rather than the training loop.
    inner: bool = False
    parent: int | None = None
    name: Text = ""
    library: Text = ""
    dataset: Text | None = None
    workers: int | None = None
    batch_size: int | None = None
    prefetch: int | None = None
    persistent: bool | None = None
    pin_memory: bool | None = None
    start_method: Text | None = None
    batch_bytes: int | None = None
    epochs: list[Epoch] = []
    batches: list[Batch] = []
    fetches: list[Fetch] = []
    fetched: Stage = Stage()
    stages: dict[Text, Stage] = {}


class Process(Record):
    pid: int
    role: Literal["main", "worker", "template", "other"] = "other"
    start_s: Seconds
    end_s: Seconds | None = None
    # Size of each library's thread pool.
    threads: dict[str, int] = {}


class Sample(Record):
    """The cheap counters. CPU, faults, reads and `kernel` are totals since the start."""

    t_s: Seconds
    processes: int
    threads: int
    cpu_user_s: Seconds
    cpu_system_s: Seconds
    rss_sum_bytes: int
    # The most that any one process holds, since the limit is per process.
    open_files: int | None = None
    read_bytes: int | None = None
    minor_faults: int | None = None
    major_faults: int | None = None
    # The rest cover the whole machine. `kernel` leaves out the counters that have not moved.
    available_bytes: int | None = None
    dev_shm_bytes: int | None = None
    kernel: dict[str, int] | None = None
    gpu_percent: float | None = None
    pinned_bytes: int | None = None
    pinned_active_bytes: int | None = None


class Memory(Record):
    """The tree's PSS by kind, and the shared memory that it holds but no process has mapped."""

    t_s: Seconds
    private_bytes: int
    shared_bytes: int
    file_bytes: int
    in_flight_bytes: int
    uss_bytes: dict[int, int] = {}

    @property
    def unreclaimable_bytes(self) -> int:
        return self.private_bytes + self.shared_bytes + self.in_flight_bytes

    @property
    def pss_bytes(self) -> int:
        return self.unreclaimable_bytes + self.file_bytes


class Failure(Record):
    """An exception's type and frames. Its message is left out: it may name a patient."""

    kind: Text
    frames: list[Text] = []
    signal: str | None = None


class Trial(Record):
    outcome: Outcome = "finished"
    failure: Failure | None = None
    duration_s: Seconds = 0
    setup_s: Seconds | None = None
    loaders: list[Loader] = []
    # Stages outside any loader: building a cache, or the consumer's reading of a batch.
    stages: dict[Text, Stage] = {}
    processes: list[Process] = []
    samples: list[Sample] = []
    memory: list[Memory] = []
    memory_cap_bytes: int | None = None
    sampler_cpu_s: Seconds = 0
    notes: dict[Text, Value] = {}
    versions: dict[str, Text] = {}

    @property
    def loader(self) -> Loader | None:
        """The loader whose consumer spent the longest on it."""
        outer = [loader for loader in self.loaders if not loader.inner and loader.epochs]
        return max(outer, key=lambda one: sum(e.duration_s for e in one.epochs), default=None)

    @property
    def peak(self) -> Memory | None:
        return max(self.memory, key=lambda memory: memory.pss_bytes, default=None)
