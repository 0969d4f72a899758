"""The estimate of tio.Queue's peak.

`estimate_queue` against the peak PSS of a real `tio.Queue`'s process tree, with shared memory in
flight, over three epochs behind a 20 ms sleep per batch. None of these settings, shapes or
transforms was used to fit it. Each is one run in a clean process, and the estimate is made in
another. A setting reads: subjects, `max_length`, `samples_per_volume`, patch side, workers, batch.
"""

from dataclasses import dataclass
from functools import partial

import torchio as tio

from benchmarks.harness import Row, not_run, real_samples
from repro.analysis import units
from repro.analysis.metrics import PEAK_PSS
from repro.estimate.queue import estimate_queue
from repro.inputs.synthetic_volumes import brain_subject, ct_pair
from repro.measure.pipeline import Pipeline, note
from repro.measure.steps import Sleep
from repro.measure.trials import Bench


@dataclass(frozen=True)
class Setting:
    files: dict
    subjects: int
    max_length: int
    per_volume: int
    side: int
    workers: int
    batch: int
    transform: object = None
    sampler: type = tio.UniformSampler

    def arguments(self):
        (key, image), *masks = self.files.items()
        masks = {name: tio.LabelMap(path) for name, path in masks}
        subject = tio.Subject({key: tio.ScalarImage(image), **masks})
        dataset = tio.SubjectsDataset([subject] * self.subjects, self.transform)
        return dataset, self.max_length, self.per_volume, self.sampler(self.side)

    def __str__(self):
        numbers = (self.subjects, self.max_length, self.per_volume, self.side, self.workers)
        return ", ".join(map(str, (*numbers, self.batch)))


def loader(s):
    return tio.SubjectsLoader(tio.Queue(*s.arguments(), num_workers=s.workers), batch_size=s.batch)


def predict(s, process_bytes):
    options = {"num_workers": s.workers, "batch_size": s.batch, "process_bytes": process_bytes}
    theirs = tio.Queue(*s.arguments(), start_background=False)
    note(ours=estimate_queue(*s.arguments(), **options).peak_bytes, theirs=theirs.get_max_memory())
    return []


def finished(bench, pipeline):
    trial = bench.measure(pipeline)
    if trial.outcome != "finished":
        raise RuntimeError(f"{trial.outcome}\n{bench.traceback}")
    return trial


def row(bench, work, s):
    trial = finished(bench, Pipeline(partial(loader, s), Sleep(0.02), epochs=3))
    said = finished(bench, Pipeline(partial(predict, s, trial.memory[0].pss_bytes))).notes
    error = said["ours"] / PEAK_PSS(trial) - 1
    return Row(
        f"{work}: {s}",
        units.size(said["ours"]),
        f"get_max_memory: {units.size(said['theirs'])}",
        f"{error:+.0%} of the measured {units.size(PEAK_PSS(trial))}",
        "within 15%",
        abs(error) <= 0.15,
    )


def run():
    brain, ct = brain_subject((160, 192, 160)), ct_pair((320, 320, 120), suffix=".nii")
    large = ct_pair((512, 512, 160), suffix=".nii")
    augment = tio.Compose([tio.RandomGamma(), tio.RandomFlip((0, 1, 2))])
    settings = {
        "160×192×160 brains": Setting(brain, 14, 24, 4, 112, 6, 3),
        "The same, gamma and flips": Setting(brain, 8, 48, 12, 80, 2, 4, augment),
        "320×320×120 CTs": Setting(ct, 9, 150, 30, 80, 1, 6),
        "The same, no workers": Setting(ct, 6, 64, 16, 112, 0, 4),
        "The same, LabelSampler": Setting(ct, 6, 32, 8, 48, 3, 8, sampler=tio.LabelSampler),
        "512×512×160 CTs": Setting(large, 8, 12, 6, 144, 2, 1),
    }
    real = "A real CT, resampled to 1.5 mm"
    if samples := real_samples():
        names = {"ct": "example_ct", "labels": "example_seg_fast_force_split"}
        files = {key: samples / f"volumes/totalseg/{name}.nii.gz" for key, name in names.items()}
        settings[real] = Setting(files, 6, 50, 25, 72, 2, 5, tio.Resample(1.5))
    else:
        yield not_run(real, "get_max_memory", "REPRO_SAMPLES is not set")
    with Bench() as bench:
        for work, s in settings.items():
            yield row(bench, work, s)
