"""MappedCacheDataset.

One sample from `dataset[index]` on one thread: load, window the intensities, then crop to 96³.
Medians of interleaved repeats, each of ten samples in a row where a sample takes under 20 ms.
Every cache is built, and its files are in the page cache unless the row says cold.
blosc2 holds the same cached tensors in memory-mapped files, in the better of
two layouts. Under the same transforms it opens its files for each sample, as we do, and MONAI's
crop picks the region and updates the metadata; bare, it only slices files that stay open.
`copy_cache=False` returns a view and reads nothing. The CT is synthetic, with LiTS's types.
Unreclaimable memory is what a fresh process gains in anonymous pages, shared memory and page
tables, once the cache is built and in use.
"""

import importlib.util
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from copy import copy
from functools import partial
from pathlib import Path
from timeit import timeit

import psutil
import torch
from monai import transforms as mt
from monai.data import CacheDataset, MetaTensor, PersistentDataset

from benchmarks.harness import Row, not_run, real_samples, side_by_side, speedup
from repro.inputs.synthetic_volumes import ct_pair
from repro.remedies import MappedCacheDataset

KEYS = ["image", "label"]
TARGET_SHAPE = (512, 512, 200)
MIB = 2**20


def pipeline(*random_part):
    load = mt.LoadImaged(KEYS, ensure_channel_first=True)
    window = mt.ScaleIntensityRanged("image", -200, 250, 0, 1, clip=True)
    return mt.Compose([load, window, *random_part]).set_random_state(0)


def crop():
    return mt.RandSpatialCropd(KEYS, 96)


def by_label():
    return mt.RandCropByPosNegLabeld(KEYS, "label", 96, image_key="image")


def per_sample(calls, repeats):
    """Median seconds. Quick readers run ten samples in a row, as they would in a worker."""
    runs = {name: 10 if timeit(call, number=1) < 0.02 else 1 for name, call in calls.items()}
    bursts = {name: partial(timeit, call, number=runs[name]) for name, call in calls.items()}
    return {name: seconds / runs[name] for name, seconds in side_by_side(bursts, repeats).items()}


def reader(dataset):
    dataset[0]
    return lambda: dataset[0]


def blosc2_readers(cached, folder, **layout):
    """One reader under MONAI's crop, and a bare one."""
    import blosc2

    def opened(path):
        return blosc2.open(path, mode="r", mmap_mode="r", dparams={"nthreads": 1})

    blosc2.set_nthreads(1)
    paths = {key: f"{tempfile.mkdtemp(dir=folder)}/{key}.b2nd" for key in KEYS}
    for key, path in paths.items():
        blosc2.asarray(cached[key].numpy(), urlpath=path, **layout)
    arrays = [opened(path) for path in paths.values()]
    shape, transform = arrays[0].shape, crop().set_random_state(0)
    hollow = {
        key: MetaTensor(torch.empty(shape, device="meta"), meta=cached[key].meta) for key in KEYS
    }

    def under_monai():
        sample = mt.apply_transform(transform, hollow)
        box = slice(None), *transform.cropper._slices
        for key, path in paths.items():
            voxels = torch.from_numpy(opened(path)[box]).as_subclass(MetaTensor)
            sample[key] = voxels.copy_meta_from(sample[key], copy_attr=False)
        return sample

    def bare():
        transform.cropper.randomize(shape[1:])
        return [array[(slice(None), *transform.cropper._slices)] for array in arrays]

    return under_monai, bare


def blosc2_rows(name, ours, cached, folder, target):
    tiled = {"chunks": (1, 96, 96, 96), "blocks": (1, 32, 32, 32), "cparams": {"clevel": 1}}
    layouts = blosc2_readers(cached, folder, **tiled), blosc2_readers(cached, folder)
    for number, peer in enumerate(["blosc2 under the same transforms", "bare blosc2"]):
        calls = {"ours": ours, "tiled": layouts[0][number], "default": layouts[1][number]}
        seconds = per_sample(calls, repeats=9)
        best_s = min(seconds["tiled"], seconds["default"])
        yield speedup(name, seconds["ours"], peer, best_s, None if number else target)


def size_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def crop_rows(name, item, folder, targeted):
    ours = reader(MappedCacheDataset([item], pipeline(crop()), folder / "mapped"))
    in_memory = CacheDataset([item], pipeline(crop()), progress=False)
    uncopied = copy(in_memory)
    uncopied.copy_cache = False
    persistent = PersistentDataset([item], pipeline(crop()), folder / "persistent")
    peers = {"CacheDataset": reader(in_memory), "PersistentDataset": reader(persistent)}
    seconds = per_sample({"ours": ours, **peers}, repeats=5)
    for peer in peers:
        yield speedup(name, seconds["ours"], peer, seconds[peer], 50 if targeted else None)

    seconds = per_sample({"ours": ours, "peer": reader(uncopied)}, repeats=9)
    yield speedup(name, seconds["ours"], "`copy_cache=False`", seconds["peer"])
    if importlib.util.find_spec("blosc2"):
        yield from blosc2_rows(name, ours, in_memory._cache[0], folder, 2 if targeted else None)
    else:
        yield not_run(name, "blosc2")

    ours = reader(MappedCacheDataset([item], pipeline(by_label()), folder / "mapped"))
    uncopied.transform = pipeline(by_label())
    seconds = per_sample({"ours": ours, "peer": reader(uncopied)}, repeats=3)
    work = f"{name}, RandCropByPosNegLabeld"
    yield speedup(work, seconds["ours"], "`copy_cache=False`", seconds["peer"])

    ours_bytes, peer_bytes = size_bytes(folder / "mapped"), size_bytes(folder / "persistent")
    yield Row(
        f"{name}, disk space with the label's index",
        f"{ours_bytes / MIB:,.1f} MiB",
        f"PersistentDataset: {peer_bytes / MIB:,.1f} MiB",
        f"{ours_bytes / peer_bytes:.0%}",
        "at most 100%",
        ours_bytes <= peer_bytes,
    )
    if targeted:
        mapped = MappedCacheDataset([item], pipeline(crop()), folder / "mapped")
        (ours_s, ours_bytes), (peer_s, peer_bytes) = cold(mapped), cold(persistent)
        row = speedup(f"{name}, cold", ours_s, "PersistentDataset", peer_s)
        row.result += f", reading {ours_bytes / MIB:.0f} MiB against {peer_bytes / MIB:.0f}"
        yield row


def cold(dataset):
    """The seconds and the bytes read from disk for a sample that is not in the page cache."""
    trials = []
    for _ in range(3):
        for path in dataset.cache_dir.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before, start = psutil.Process().io_counters().read_bytes, time.perf_counter()
        dataset[0]
        elapsed_s = time.perf_counter() - start
        trials.append((elapsed_s, psutil.Process().io_counters().read_bytes - before))
    return sorted(trials)[1]


def unreclaimable_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmPTE):\s+(\d+)", status)))


def held_bytes(items, cache_dir):
    before = unreclaimable_bytes()
    if cache_dir:
        dataset = MappedCacheDataset(items, pipeline(crop()), cache_dir)
    else:
        dataset = CacheDataset(items, pipeline(crop()), progress=False)
    for index in list(range(len(items))) * (10 if cache_dir else 1):
        dataset[index]
    return max(0, unreclaimable_bytes() - before)


def memory_rows(folder):
    pair = ct_pair(TARGET_SHAPE, suffix=".nii")
    for count in (2, 6):
        # Neither cache can tell that the items name the same files.
        items = [{**pair, "number": number} for number in range(count)]
        held = []
        for cache_dir in (folder / str(count), None):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                held.append(process.submit(held_bytes, items, cache_dir).result())
        yield Row(
            f"Unreclaimable memory, {count} volumes of 512×512×200",
            f"{held[0] / MIB:,.0f} MiB",
            f"CacheDataset: {held[1] / MIB:,.0f} MiB",
            f"{held[0] / held[1]:.1%}",
            "at most 5%",
            held[0] <= 0.05 * held[1],
        )


def run():
    torch.set_num_threads(1)
    # First, while this process's heap has no free space for the children to reuse.
    with tempfile.TemporaryDirectory() as folder:
        yield from memory_rows(Path(folder))
    inputs = {
        "512×512×200": ct_pair(TARGET_SHAPE, suffix=".nii"),
        "256×256×120": ct_pair((256, 256, 120)),
        "512×512×432, LiTS's median": ct_pair((512, 512, 432), suffix=".nii"),
    }
    if samples := real_samples():
        names = ("example_ct.nii.gz", "example_seg_fast_force_split.nii.gz")
        files = [samples / "volumes" / "totalseg" / name for name in names]
        inputs["Real CT, 122×101×112"] = dict(zip(KEYS, files, strict=True))
    for name, item in inputs.items():
        with tempfile.TemporaryDirectory() as folder:
            yield from crop_rows(name, item, Path(folder), targeted=name == "512×512×200")
