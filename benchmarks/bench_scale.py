"""Ten times the usual size.

Each remedy and command on a usual input and on one ten times as large, neither of which it was
tuned to. The result is the second time over the first: near 10× is linear, and near 1× is a fixed
cost. Each time is the better of two. Commands are timed from the shell, with
Python's start. Inputs are synthetic.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torchio as tio
from monai import transforms as mt
from torch.utils.data import DataLoader

from benchmarks.harness import Row
from repro import remedies
from repro.analysis import units
from repro.estimate.cache import estimate_cache
from repro.inputs.synthetic_slides import synthetic_slide
from repro.inputs.synthetic_volumes import ct_pair
from repro.inputs.volumes import find_volumes

KEYS = ["image", "label"]
TRAINING = """
import sys, torch
loader = torch.utils.data.DataLoader(range(100), num_workers=1, persistent_workers=True)
for _ in range(int(sys.argv[1])):
    list(loader)
"""


def row(work, prepare, usual):
    """`prepare(size)` returns the call to time."""

    def seconds(size):
        call = prepare(size)
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    small_s, large_s = (min(seconds(size), seconds(size)) for size in (usual, 10 * usual))
    return Row(
        work.format(f"{usual:,} and {10 * usual:,}"),
        f"{units.seconds(small_s)} and {units.seconds(large_s)}",
        "",
        f"{large_s / small_s:.1f}× as long",
    )


def elastic(kind, depth):
    image = torch.rand(1, 230, 190, depth)
    label = (image > 0.5).to(torch.uint8)
    if kind == "RandomElasticDeformationd":
        transform = remedies.RandomElasticDeformationd(KEYS, mode=("bilinear", "nearest"))
        return partial(transform, {"image": image, "label": label})
    if kind == "BatchElasticDeformation":
        return partial(remedies.BatchElasticDeformation(), image[None])
    subject = tio.Subject(image=tio.ScalarImage(tensor=image), label=tio.LabelMap(tensor=label))
    return partial(remedies.RandomElasticDeformation(), subject)


def slide(kind, rows):
    path = synthetic_slide((rows, 9000))
    if kind == "LoadGridPatchd":
        return partial(remedies.LoadGridPatchd("image", 224), {"image": path})
    if kind == "iter_grid_patches":
        return lambda: sum(1 for _ in remedies.iter_grid_patches(path, 224))
    return partial(remedies.grid_patches, path, 224)


def scans(folder, count):
    """A new folder in the Decathlon's layout."""
    root, pair = Path(tempfile.mkdtemp(dir=folder)), ct_pair((48, 48, 40))
    for key in KEYS:
        (root / key).mkdir()
        for number in range(count):
            (root / key / f"case_{number}.nii.gz").write_bytes(pair[key].read_bytes())
    return root


def cache(folder, use, count):
    root = scans(folder, count)
    items = find_volumes(str(root / "image"), str(root / "label"))
    load = mt.LoadImaged(KEYS, ensure_channel_first=True)
    transform = mt.Compose([load, mt.RandSpatialCropd(KEYS, 24)])
    if use == "estimate":
        return partial(estimate_cache, items, transform)

    def epoch():
        dataset = remedies.MappedCacheDataset(items, transform, root / "cache")
        return [dataset[index]["image"].shape for index in range(count)]

    if use == "built":
        epoch()
    return epoch


def find(folder, count):
    root = scans(folder, count)
    return partial(find_volumes, str(root / "image"), str(root / "label"))


def queue(count):
    files = ct_pair((110, 90, 70))
    subject = tio.Subject(image=tio.ScalarImage(files["image"]), label=tio.LabelMap(files["label"]))
    dataset, sampler = tio.SubjectsDataset([subject] * count), tio.LabelSampler(40)
    options = {"samples_per_volume": 6, "max_bytes": 2**26, "num_workers": 2}
    patches = remedies.PatchQueue(dataset, sampler=sampler, **options)
    return lambda: sum(1 for _ in tio.SubjectsLoader(patches, batch_size=4))


def packed(count):
    items = ({"image": f"case_{number}.nii.gz", "age": number % 90} for number in range(count))
    return lambda: sum(1 for _ in remedies.PackedList(items))


def shared(mib):
    loader = DataLoader([torch.ones(mib, 2**18)] * 20, num_workers=2)
    return lambda: sum(1 for _ in remedies.SharedBatchLoader(loader))


def repro(*words):
    command = [sys.executable, "-m", "repro", *map(str, words)]
    subprocess.run(command, check=True, capture_output=True)


def command(folder, name, epochs):
    out = folder / f"watched-{epochs}"
    watch = partial(repro, "watch", "--out", out, "--", sys.executable, "-c", TRAINING, epochs)
    if name == "watch":
        return watch
    if name == "report":
        return partial(repro, "report", max(out.iterdir()))
    return partial(repro, "compare", *[max(out.iterdir())] * 2, "--out", folder / "compared")


def run():
    for kind in (
        "RandomElasticDeformation",
        "RandomElasticDeformationd",
        "BatchElasticDeformation",
    ):
        yield row(f"`{kind}`, {{}} slices of 230×190", partial(elastic, kind), 120)
    for kind in ("grid_patches", "iter_grid_patches", "LoadGridPatchd"):
        yield row(f"`{kind}`, {{}} rows of 9,000 pixels", partial(slide, kind), 3000)
    yield row("`PatchQueue`, an epoch of {} subjects", queue, 30)
    yield row("`PackedList`, packing and reading {} items", packed, 100_000)
    yield row("`SharedBatchLoader`, 20 batches of {} MiB", shared, 30)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for work, use in {
            "`MappedCacheDataset`, the first epoch": "new",
            "`MappedCacheDataset`, a later job's epoch": "built",
            "`estimate_cache`": "estimate",
        }.items():
            yield row(work + " of {} scans", partial(cache, folder, use), 50)
        yield row("`repro run`, finding and pairing {} scans", partial(find, folder), 200)
        for name in ("watch", "report", "compare"):
            yield row(
                f"`repro {name}`, {{}} epochs of 100 batches", partial(command, folder, name), 20
            )
