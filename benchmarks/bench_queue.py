"""PatchQueue.

The queue thread's set-up: 16 subjects of three 181×217×181 images (synthetic, gzipped, with
Colin27's types), five 128³ patches from each, batches of two through `tio.SubjectsLoader`, and no
transform. `tio.Queue` has `max_length=40`, and `max_bytes` is the size of those 40 patches. The
trainer reads every byte and does nothing else. Each run is three epochs in a clean process, worker
starts included; figures are medians of interleaved runs. Memory is the peak PSS over the process
tree, with shared memory in flight. Mixing is the mean number of subjects among eight patches in a
row. The limit is what the cores could do with only SimpleITK's reading and TorchIO's collation.
"""

import os
import statistics
import time
from dataclasses import dataclass, replace
from functools import partial

import SimpleITK as sitk
import torch
import torchio as tio

from benchmarks.harness import Row, not_run, real_samples
from repro.inputs.synthetic_volumes import brain_subject
from repro.measure.pipeline import Pipeline, note
from repro.measure.steps import Sleep
from repro.measure.trials import Bench
from repro.remedies import PatchQueue

EPOCHS = 3
MIB = 2**20


@dataclass(frozen=True)
class SetUp:
    files: dict
    voxel_bytes: int
    subjects: int = 16
    side: int = 128
    per_volume: int = 5
    length: int = 40
    workers: int = 8

    @property
    def max_bytes(self):
        return self.length * self.side**3 * self.voxel_bytes

    def dataset(self):
        kinds = [tio.ScalarImage, tio.LabelMap, tio.LabelMap]
        images = {key: kinds[i](path) for i, (key, path) in enumerate(self.files.items())}
        return tio.SubjectsDataset([tio.Subject(**images, number=i) for i in range(self.subjects)])


def theirs(s):
    sampler = tio.UniformSampler(s.side)
    queue = tio.Queue(s.dataset(), s.length, s.per_volume, sampler, num_workers=s.workers)
    return tio.SubjectsLoader(queue, batch_size=2)


def ours(s, **options):
    queue = PatchQueue(
        s.dataset(),
        sampler=tio.UniformSampler(s.side),
        samples_per_volume=s.per_volume,
        max_bytes=s.max_bytes,
        num_workers=s.workers,
        **options,
    )
    return tio.SubjectsLoader(queue, batch_size=2)


def train(loader, step, epochs):
    distinct = []
    for _ in range(epochs):
        numbers = []
        for batch in loader:
            step(batch)
            numbers += batch["number"].tolist()
        distinct += [len(set(numbers[i : i + 8])) for i in range(len(numbers) - 7)]
    note(mixing=statistics.mean(distinct), patches=len(numbers) * epochs)


def measure(bench, builds, repeats):
    """For each build: patches per second, peak PSS and mixing."""
    pipelines = {
        name: Pipeline(build, epochs=EPOCHS, train=train) for name, build in builds.items()
    }
    found = {}
    for variant in bench.compare(pipelines, repeats).variants:
        if len(variant.finished) < repeats:
            raise RuntimeError(f"{variant.name}: {variant.trials[-1].outcome}\n{bench.traceback}")
        rows = [
            (
                trial.notes["patches"]
                / (trial.setup_s + sum(epoch.duration_s for epoch in trial.loader.epochs)),
                trial.peak.pss_bytes,
                trial.notes["mixing"],
            )
            for trial in variant.finished
        ]
        found[variant.name] = [statistics.median(column) for column in zip(*rows, strict=True)]
    return found


def rows(work, our, their, has_target=False):
    speed, memory = our[0] / their[0], our[1] / their[1]
    yield Row(
        work,
        f"{our[0]:,.1f} patches/s",
        f"tio.Queue: {their[0]:,.1f}",
        f"{speed:.2f}× as fast",
        *(("3×", speed >= 3) if has_target else ()),
    )
    yield Row(
        "… its memory",
        f"{our[1] / MIB:,.0f} MiB",
        f"tio.Queue: {their[1] / MIB:,.0f} MiB",
        f"{memory:.2f} of it",
        *(("at most 1", memory <= 1) if has_target else ()),
    )
    yield Row("… its mixing", f"{our[2]:.1f}", f"tio.Queue: {their[2]:.1f}", "of 8 at best")


def limit_row(s, their_rate):
    def cpu_s(call):
        start = time.process_time()
        call()
        return time.process_time() - start

    def read():
        return [sitk.ReadImage(path) for path in s.files.values()]

    patches = list(tio.UniformSampler(s.side)(s.dataset()[0], 2))
    collate = partial(tio.SubjectsLoader._collate, patches)
    patch_s = min(cpu_s(read) for _ in range(5)) / s.per_volume
    patch_s += min(cpu_s(collate) for _ in range(5)) / 2
    rate = len(os.sched_getaffinity(0)) / patch_s
    return Row("The limit", f"{rate:,.1f} patches/s", "", f"{rate / their_rate:.2f}× tio.Queue")


def budget_rows(bench, s):
    """Behind a slow trainer the queue is full, so a larger budget shows in the peak."""

    def peak_bytes(**changes):
        trial = bench.measure(Pipeline(partial(ours, replace(s, **changes)), Sleep(0.08)))
        return trial.peak.pss_bytes

    base = peak_bytes(length=10, subjects=16)
    for subjects in (16, 32):
        grown = peak_bytes(length=50, subjects=subjects) - base
        allowed = replace(s, length=40).max_bytes
        yield Row(
            f"{allowed / MIB:,.0f} MiB more budget, {subjects} subjects, an 80 ms sleep per batch",
            f"peak {grown / MIB:,.0f} MiB higher",
            "",
            f"{grown / allowed:.2f} of the budget added",
        )


def run():
    thread = SetUp(brain_subject(), voxel_bytes=8)
    two = replace(thread, workers=2)
    with Bench() as bench:
        builds = {
            "theirs": partial(theirs, thread),
            "ours": partial(ours, thread),
            "kept": partial(ours, thread, persistent_workers=True),
            "tuned": partial(ours, two, persistent_workers=True),
        }
        found = measure(bench, builds, repeats=3)
        yield from rows("The thread's set-up", found["ours"], found["theirs"], has_target=True)
        yield from rows("With `persistent_workers=True`", found["kept"], found["theirs"])
        work = "With that and two workers, against the thread's eight"
        yield from rows(work, found["tuned"], found["theirs"])
        others = {"Two workers each, one run": two}
        work = "A real CT and its labels, 32³ patches, 40 a subject, two workers, one run"
        if samples := real_samples():
            names = {"ct": "example_ct", "labels": "example_seg_fast_force_split"}
            files = {k: samples / f"volumes/totalseg/{name}.nii.gz" for k, name in names.items()}
            others[work] = SetUp(files, 5, side=32, per_volume=40, length=320, workers=2)
        else:
            yield not_run(work, "tio.Queue", "REPRO_SAMPLES is not set")
        for work, s in others.items():
            pair = measure(bench, {"ours": partial(ours, s), "theirs": partial(theirs, s)}, 1)
            yield from rows(work, pair["ours"], pair["theirs"])
        yield from budget_rows(bench, two)
    torch.set_num_threads(1)
    yield limit_row(thread, found["theirs"][0])
