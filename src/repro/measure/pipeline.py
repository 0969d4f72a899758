"""A pipeline to measure, and what its clean process does with it."""

import multiprocessing
import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from repro.measure import carry
from repro.measure.steps import Sleep, read_batch
from repro.probe import facts, stage, watched
from repro.probe.events import emit, flush

READ = "read the batch"
Step = Callable[[Any], object]


def plain_loop(loader: Iterable[Any], step: Step, epochs: int) -> None:
    batches = watched(loader)
    for _ in range(epochs):
        for batch in batches:
            step(batch)


@dataclass(frozen=True)
class Pipeline:
    """`build()` returns any iterable of batches. Its time is the set-up.

    `train(loader, step, epochs)` replaces the plain loop, for example by a Lightning Trainer; the
    probe sees PyTorch's loaders there, and others once wrapped in `watched`. `env` is in force from
    before the first import, which costs one more template process for each distinct `env`.

    At `memory_cap_bytes` of unreclaimable memory, or when the machine's is nearly gone, the whole
    tree is stopped. With `kill_worker_at_cap` its largest worker is killed first, as the kernel
    would, so that the record shows what the trainer then sees.
    """

    build: Callable[[], Iterable[Any]]
    step: Step = field(default_factory=Sleep)
    epochs: int = 1
    train: Callable[[Any, Step, int], object] = plain_loop
    env: dict[str, str] = field(default_factory=dict)
    start_method: str | None = None
    memory_cap_bytes: int | None = None
    kill_worker_at_cap: bool = False
    time_cap_s: float | None = None


def note(**values: Any) -> None:
    """From a measured process or its workers, put JSON values in the trial's `notes`."""
    emit("note", {k: v.tolist() if hasattr(v, "tolist") else v for k, v in values.items()})
    flush()


def _seed(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def run(packed: bytes, seed: int) -> object:
    """Run a pipeline. Return its loader, to be kept alive for the last reading of memory."""
    loader = None
    # A pipeline may use up the descriptors, and saying so takes one.
    spare = os.open(os.devnull, os.O_RDONLY)
    try:
        pipeline: Pipeline = carry.unpack(packed)
        multiprocessing.set_start_method(pipeline.start_method, force=True)
        _seed(seed)

        def step(batch: Any) -> object:
            with stage(READ):
                read_batch(batch)
            return pipeline.step(batch)

        start_ns = time.monotonic_ns()
        loader = pipeline.build()
        emit("setup", time.monotonic_ns() - start_ns)
        pipeline.train(loader, step, pipeline.epochs)
        os.close(spare)
    except BaseException as error:
        os.close(spare)
        emit("failure", facts.failure(error), traceback.format_exc())
    end_ns = time.monotonic_ns()
    emit("versions", facts.versions())
    emit("done", end_ns)
    flush()
    return loader
