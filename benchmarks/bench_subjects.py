"""PackedList.

TorchIO subjects that are never loaded, read in one shuffled epoch by two forked workers, in a clean
process. The thread's subject is one image with an empty path; the realistic one is three images and
four fields. Growth is a worker's USS from its start to its peak, so it includes the few MiB that
any forked worker copies of the interpreter. Each memory figure is one run. A read is `items[i]` at
a random index, in one process with nothing else reading, and is the median of interleaved runs.
"""

import random
from functools import partial
from multiprocessing import Manager

import psutil
import torchio as tio
from torch.utils.data import DataLoader

from benchmarks.harness import Row, side_by_side
from repro.analysis import units
from repro.analysis.metrics import PEAK_PSS, WORKER_USS
from repro.inputs.synthetic_volumes import brain_subject
from repro.measure.pipeline import Pipeline, note
from repro.measure.trials import Bench
from repro.remedies import PackedList

READS = 2000


def threads_subject(number):
    return tio.Subject(image=tio.ScalarImage(path=""))


def realistic_subject(files, number):
    images = {key: tio.ScalarImage(path) for key, path in files.items()}
    return tio.Subject(images, name=f"sub-{number}", age=number % 90, site="A", weight=number / 7)


def managed(items):
    return Manager().list(list(items))


def note_start(worker_id):
    note(start_bytes=psutil.Process().memory_full_info().uss)


def loader(hold, make, count):
    dataset = tio.SubjectsDataset(hold(map(make, range(count))), load_getitem=False)
    # Kept alive for the last reading of memory.
    options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": note_start}
    return DataLoader(dataset, 50, shuffle=True, collate_fn=len, **options)


def memory_rows(bench, work, make, count, holders, has_target):
    growth, peak = {}, {}
    for name, hold in {"ours": PackedList, **holders}.items():
        trial = bench.measure(Pipeline(partial(loader, hold, make, count), start_method="fork"))
        if trial.outcome != "finished":
            raise RuntimeError(f"{name}: {trial.outcome}\n{bench.traceback}")
        growth[name], peak[name] = WORKER_USS(trial) - trial.notes["start_bytes"], PEAK_PSS(trial)
    share = growth["ours"] / growth["list"]
    yield Row(
        f"{count:,} {work}: a worker's growth",
        units.size(growth["ours"]),
        "; ".join(f"{name}: {units.size(growth[name])}" for name in holders),
        f"{share:.1%} of the list's",
        *(("at most 5%", share <= 0.05) if has_target else ()),
    )
    yield Row(
        "… peak PSS over the tree",
        units.size(peak["ours"]),
        "; ".join(f"{name}: {units.size(peak[name])}" for name in holders),
        f"{peak['ours'] / peak['list']:.2f} of the list's",
    )


def read_row(work, make):
    items = [make(number) for number in range(5 * READS)]
    order = random.Random(0).sample(range(len(items)), READS)

    def read(held):
        for index in order:
            held[index]

    with Manager() as manager:
        held = {"ours": PackedList(items), "manager": manager.list(items), "list": items}
        seconds = side_by_side({name: partial(read, one) for name, one in held.items()})
    ours, theirs, plain = (units.seconds(total / READS) for total in seconds.values())
    ratio = seconds["manager"] / seconds["ours"]
    peers = f"Manager().list: {theirs}; list: {plain}"
    return Row(f"A read, {work}", ours, peers, f"{ratio:.2f}× as fast", "2×", ratio >= 2)


def run():
    realistic = partial(realistic_subject, brain_subject((8, 8, 8)))
    plain, both = {"list": list}, {"list": list, "Manager().list": managed}
    with Bench() as bench:
        yield from memory_rows(bench, "of the thread's", threads_subject, 120_000, plain, True)
        yield from memory_rows(bench, "realistic subjects", realistic, 40_000, plain, True)
        yield from memory_rows(bench, "of the thread's", threads_subject, 10_000, both, False)
    yield read_row("the thread's subject", threads_subject)
    yield read_row("a realistic subject", realistic)
