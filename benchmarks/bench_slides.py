"""Patches from whole slides.

Patches are 256 pixels square, and files are in the page cache. "Real tissue" is the CMU-1 sample
repeated 4 by 5 times and stored again as 256-pixel JPEG tiles; "real SVS" is that sample itself,
whose tiles are 240 pixels. A bag keeps the patches whose mean is below 220; its peer is MONAI's
`WSIReader`, with the faster of two backends, and `GridPatch` on the array. Bags are timed by the
clock. Grids are timed in CPU seconds, a slide's opening included, against one `read_region` a patch
with each reader's default cache. Times are medians of interleaved repeats. Memory is the rise in a
fresh process's peak resident size after its imports, less the patches returned.

On the tile grid cuCIM does little but decode, while ours also puts the channels first. Its speed
there varies between runs, as libjpeg-turbo's does with the alignment of its buffer. On a small
slide MONAI's copies cost less, so even "only decoding" may not be 3.5 times as fast.

cuCIM is not in the `bench` extra, because it depends on CUDA's libraries. Its CPU reader works
without them: `pip install --no-deps cucim-cu12`.
"""

import multiprocessing
import re
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import tifffile
import torch
from imagecodecs import jpeg_decode
from monai.data import WSIReader
from monai.transforms import GridPatch

from benchmarks.harness import Row, not_run, real_samples, side_by_side, speedup
from repro.inputs.store import generated
from repro.inputs.synthetic_slides import synthetic_slide
from repro.remedies import grid_patches, iter_grid_patches

SIDE = 256
THRESHOLD = 220 * 3 * SIDE**2
MIB = 2**20


def real_mosaic(svs: Path) -> Path:
    def write(path):
        pixels = np.tile(tifffile.imread(svs), (4, 5, 1))
        tifffile.imwrite(
            path,
            pixels,
            tile=(SIDE, SIDE),
            compression="jpeg",
            compressionargs={"level": 80},
            resolution=(20_000, 20_000),
            resolutionunit="centimeter",
        )

    return generated("slides/cmu1-4x5-q80.tif", write)


def monai_bag(path, backend):
    reader = WSIReader(backend)
    with reader.read(str(path)) as slide:
        return GridPatch((SIDE, SIDE), threshold=THRESHOLD)(reader.get_data(slide)[0])


def only_decode(path):
    """Read and decode each tile, into one unaligned buffer, which is libjpeg-turbo's best case."""
    out = np.empty(SIDE * SIDE * 3 + 8, np.uint8)[8:].reshape(SIDE, SIDE, 3)
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[0]
        for data, _ in tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts):
            jpeg_decode(data, out=out)


def bag_rows(name, path, repeats):
    ours = partial(grid_patches, path, SIDE, threshold=THRESHOLD)
    assert torch.equal(ours().as_tensor(), monai_bag(path, "tifffile").as_tensor())
    calls = {
        "ours": partial(ours, threads=1),
        "decoding": partial(only_decode, path),
        "threads": partial(ours, threads=2),
        "tifffile": partial(monai_bag, path, "tifffile"),
    }
    seconds = side_by_side(calls, repeats)
    # Several times slower than the other backend, so once is enough.
    seconds |= side_by_side({"OpenSlide": partial(monai_bag, path, "openslide")}, 1)
    work, one = f"Bag, {name}", seconds["ours"]
    faster, slower = sorted(["tifffile", "OpenSlide"], key=seconds.get)
    yield speedup(f"{work}, one thread", one, f"MONAI, {faster}", seconds[faster], 3.5)
    yield speedup(f"{work}, one thread", one, f"MONAI, {slower}", seconds[slower])
    row, ratio = speedup(work, one, "only decoding", seconds["decoding"]), one / seconds["decoding"]
    yield Row(work, row.ours, row.peer, f"{ratio:.2f}× as long", "at most 1.25×", ratio <= 1.25)
    yield speedup(f"{work}, two threads", seconds["threads"], "ours on one", one, 1)


def read_openslide(path, corners):
    import openslide

    with openslide.OpenSlide(path) as slide:
        for corner in corners:
            np.asarray(slide.read_region(corner, 0, (SIDE, SIDE)))


def read_tiffslide(path, corners):
    import tiffslide

    with tiffslide.TiffSlide(path) as slide:
        for corner in corners:
            slide.read_region(corner, 0, (SIDE, SIDE), as_array=True)


def read_fastslide(path, corners):
    import fastslide

    with fastslide.FastSlide.from_file_path(path) as slide:
        for corner in corners:
            slide.read_region(corner, 0, (SIDE, SIDE)).numpy()


def read_cucim(path, corners):
    from cucim.clara import CuImage

    with CuImage(path) as slide:
        for corner in corners:
            np.asarray(slide.read_region(corner, (SIDE, SIDE), 0))


READERS = {
    "cuCIM": read_cucim,
    "fastslide": read_fastslide,
    "OpenSlide": read_openslide,
    "tiffslide": read_tiffslide,
}


def grid_rows(name, path, offset, target, repeats):
    with tifffile.TiffFile(path) as tiff:
        rows, columns = (range(offset, side - SIDE + 1, SIDE) for side in tiff.pages[0].shape[:2])
    corners = [(x, y) for y, x in product(rows, columns)]
    work = f"Grid, {name}, patches per CPU-second"
    calls = {"ours": lambda: deque(iter_grid_patches(path, SIDE, offset=offset, threads=1), 0)}
    for peer, read in READERS.items():
        if not find_spec(peer.lower()):
            yield not_run(work, peer)
            continue
        try:
            read(str(path), corners[:1])
        except (RuntimeError, ValueError):
            yield not_run(work, peer, "it cannot read this file")
        else:
            calls[peer] = partial(read, str(path), corners)
    seconds = side_by_side(calls, repeats, time.process_time)
    rate = {reader: len(corners) / spent for reader, spent in seconds.items()}
    ours = rate.pop("ours")
    peers = sorted(rate, key=rate.get, reverse=True)
    ratio = ours / rate[peers[0]]
    listed = "; ".join(f"{peer}: {rate[peer]:,.0f}" for peer in peers)
    result = f"{ratio:.2f}× the fastest"
    yield Row(work, f"{ours:,.0f}", listed, result, f"{target}×", ratio >= target)


def _status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _overhead_bytes(path, options):
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of the imports
    before = _status_bytes("VmRSS")
    bag = grid_patches(path, SIDE, **options)
    return _status_bytes("VmHWM") - before - bag.nbytes


def bag_overhead_bytes(path, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_overhead_bytes, path, options).result()


def memory_row(shape, what, **options):
    mib = bag_overhead_bytes(synthetic_slide(shape), **options) / MIB
    work = f"Memory, synthetic {shape[0]:,}×{shape[1]:,}, {what}"
    level = f"the level decoded: {3 * np.prod(shape) / MIB:,.0f} MiB"
    return Row(work, f"{mib:,.0f} MiB", level, "", "at most 256 MiB", mib <= 256)


def run():
    tifffile.TIFF.MAXWORKERS = 1  # MONAI's reader has no setting for tifffile's threads
    small, large = synthetic_slide((4000, 4000), seed=1), synthetic_slide((11_900, 11_100), seed=1)
    samples = real_samples()
    if samples:
        svs = samples / "slides" / "CMU-1-Small-Region.svs"
        yield from bag_rows("real tissue 11,868×11,100", real_mosaic(svs), 5)
        yield from grid_rows("real SVS, off the tiles", svs, 0, 2, 5)
        yield from grid_rows("real tissue, on the tiles", real_mosaic(svs), 0, 1, 3)
    else:
        yield not_run("Real tissue", "all", "REPRO_SAMPLES is not set")
    yield from bag_rows("synthetic 11,900×11,100", large, 5)
    yield from bag_rows("synthetic 4,000×4,000", small, 5)
    yield from grid_rows("synthetic, off the tiles", small, 100, 2, 5)
    yield from grid_rows("synthetic, on the tiles", small, 0, 1, 5)
    yield memory_row((50_000, 50_000), "tissue, off the tiles", threshold=THRESHOLD, offset=100)
    darkest = {"num_patches": 100, "sort_fn": "min", "offset": 100}
    yield memory_row((1024, 500_000), "100 darkest, off the tiles", **darkest)
