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


class Spot(Record):
    """A place where the making of batches spent time, estimated from samples of the stack.

    A loader's spots don't overlap, and cover its fetches, whatever `stages` also covers.
    """

    # Transforms and the user's own functions, outermost first. Empty in a library's data set.
    path: list[Text] = []
    # What the last of them had called, such as `numpy.load` or `copy.deepcopy`, if known.
    call: Text = ""
    # `wait` is for a lock, a thread or an inner loader, and `import` for a module's first use.
    kind: Literal["compute", "read", "copy", "collate", "wait", "import"] = "compute"
    wall_s: Seconds = 0
    hits: int = 0


class Draws(Record):
    """A random generator that moved while one process made its first batches of one epoch.

    `states` are digests: before the first batch, then after each. Equal digests mean equal draws
    from there on. Reading them consumes no number.
    """

    pid: int
    epoch: int
    # `random`, `numpy.random`, `torch`, or a class and its attribute, such as `RandFlipd.R`.
    generator: Text
    states: list[str]
    # In how many of those batches it moved.
    moves: int = 1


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
    # The first of its process in an epoch, which pays for imports and cold caches.
    first: bool = False
    # The rest are read on as many fetches as a small time budget allows.
    # CPU time of the fetching thread alone. The rest of `cpu_s` is other threads'.
    own_cpu_s: Seconds | None = None
    # How long that thread was ready to run but had no core.
    queued_s: Seconds | None = None
    # How often any thread of the process was taken off its core.
    preemptions: int | None = None
    # Bytes that the process read from files, cached or not. Memory maps don't count.
    read_bytes: int | None = None
    # The most memory seen allocated above the fetch's start: the volumes behind the patches.
    allocated_bytes: int | None = None


class Epoch(Record):
    """`wait_s` includes `first_wait_s` (with the workers' start) and `end_wait_s` (their end)."""

    start_s: Seconds
    batches: int = 0
    samples: int = 0
    first_wait_s: Seconds = 0
    end_wait_s: Seconds = 0
    wait_s: Seconds = 0
    step_s: Seconds = 0
    # CPU time of the consumer's process during the steps.
    step_cpu_s: Seconds | None = None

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
    batch_tensors: int | None = None
    epochs: list[Epoch] = []
    batches: list[Batch] = []
    fetches: list[Fetch] = []
    fetched: Stage = Stage()
    stages: dict[Text, Stage] = {}
    rank: int | None = None
    # Whether its sampler is a random one. None for iterable data sets and unknown samplers.
    shuffle: bool | None = None
    # Whether most of its steps ran a backward pass. None if its process never ran one.
    trains: bool | None = None
    # False when it is read under `no_grad` or `inference_mode`.
    grad_enabled: bool | None = None
    # Loaders that a script builds anew, each epoch or each subject, share one record.
    instances: int = 1
    # The count and the sums of all epochs, of which `epochs` holds at most a thousand.
    epoch_count: int | None = None
    total: Epoch | None = None
    # The slowest fetches of the whole run, slowest first, leaving out those marked `first`.
    slowest: list[Fetch] = []
    profile: list[Spot] = []
    # From the first epochs. Empty if no generator moved, and None if none was looked at.
    draws: list[Draws] | None = None
    # A patch queue's refills, with all that they waited for.
    refills: Stage | None = None
    # A wait that no batch ended: still open, or cut short by an error or a signal.
    waiting_since_s: Seconds | None = None
    waiting_s: Seconds | None = None


class Process(Record):
    pid: int
    role: Literal["main", "worker", "template", "other"] = "other"
    start_s: Seconds
    end_s: Seconds | None = None
    # Size of each library's thread pool.
    threads: dict[str, int] = {}
    parent: int | None = None
    rank: int | None = None
    # For a worker, the `pid` and `number` of its loader.
    loader: tuple[int, int] | None = None
    # The signal that ended it, unless its parent sent that, or the whole run was interrupted.
    signal: str | None = None
    exit_code: int | None = None
    # Its own limits, which a script may have changed.
    open_files_limit: int | None = None
    cores: int | None = None


class Use(Record):
    """One process's own cheap counters. CPU, waiting and faults are totals since its start."""

    # Resident anonymous memory. A leak raises it. Copy-on-write raises only USS and the faults.
    anon_bytes: int | None = None
    open_files: int = 0
    threads: int = 0
    cpu_s: Seconds = 0
    # How long its main thread was ready to run but had no core.
    queued_s: Seconds | None = None
    minor_faults: int | None = None
    # Read now and then, for the one child that takes the most page faults.
    uss_bytes: int | None = None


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
    # Core-seconds on the cores that the tree may use. Busy less the tree's own is other load.
    idle_s: Seconds | None = None
    busy_s: Seconds | None = None
    # By pid, for at most the 64 largest processes.
    each: dict[int, Use] = {}

    @property
    def cpu_s(self) -> float:
        return self.cpu_user_s + self.cpu_system_s

    @property
    def others_cpu_s(self) -> float:
        """What other programs have used, or 0 where that is not known."""
        return 0 if self.busy_s is None else self.busy_s - self.cpu_s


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
    # What the message was about, where it is one of these.
    about: Literal["shared memory", "open files", "memory", "timeout", "worker"] | None = None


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
    # Each process's main thread, outermost frame first, during the last wait that no batch ended.
    stacks: dict[int, list[Text]] = {}
    # Of a watched command: its exit code, or minus the signal. None while it runs.
    exit_code: int | None = None
    # Brief loaders that were dropped to keep the record small.
    loaders_left_out: int = 0

    @property
    def loader(self) -> Loader | None:
        """The loader whose consumer spent the longest on it."""
        outer = [loader for loader in self.loaders if not loader.inner and loader.epochs]
        return max(outer, key=lambda one: sum(e.duration_s for e in one.epochs), default=None)

    @property
    def peak(self) -> Memory | None:
        return max(self.memory, key=lambda memory: memory.pss_bytes, default=None)
