"""How often tiles are decoded, on how many threads, and in how much memory."""

import sys
import threading

import numpy as np
import pytest
import tifffile
import torch
from imagecodecs import jpeg_encode

from benchmarks.bench_slides import bag_overhead_bytes
from repro.remedies import grid_patches, iter_grid_patches
from repro.remedies.slides import cutter
from repro.remedies.slides.level import Level, open_level


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"overlap": 0.75, "offset": (3, 5)},
        {"pad_mode": "reflect", "offset": (-7, -7)},
        {"pad_mode": "wrap"},
        {"num_patches": 3, "sort_fn": "min"},
    ],
)
@pytest.mark.parametrize("run_bytes", [1, 2**24])
@pytest.mark.parametrize("read", [grid_patches, lambda *a, **k: list(iter_grid_patches(*a, **k))])
def test_each_tile_is_decoded_once(small_slide, decoded, monkeypatch, options, run_bytes, read):
    monkeypatch.setattr(cutter, "RUN_BYTES", run_bytes)
    read(small_slide, 21, threads=3, **options)
    assert set(decoded().values()) == {1}


def test_only_the_tiles_that_are_needed_are_decoded(small_slide, decoded):
    grid_patches(small_slide, 16, num_patches=2)
    assert decoded() == {(0, 0): 1}


def test_a_stream_reads_as_it_goes(small_slide, decoded):
    next(iter_grid_patches(small_slide, 16))
    assert {row for row, _ in decoded()} == {0}


def test_without_room_tiles_are_decoded_again(small_slide, decoded, monkeypatch):
    monkeypatch.setattr(cutter, "KEPT_BYTES", 3 * 16 * 32 * 3)
    grid_patches(small_slide, 21)
    assert set(decoded().values()) == {1, 2}


def test_the_main_process_decodes_on_several_threads(small_slide, monkeypatch):
    both, seen, decode = threading.Barrier(2, timeout=60), set(), Level.tile

    def meet(level, *position):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            both.wait()
        return decode(level, *position)

    monkeypatch.setattr(Level, "tile", meet)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    grid_patches(small_slide, 16)
    assert len(seen) == 2


def test_the_file_is_only_moved_under_the_lock(tmp_path, monkeypatch):
    """Else one thread's seek lands between another's seek and read, and gives wrong pixels."""
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((32, 32, 3), "u1"), compression="jpeg")
    locked, seek = [], tifffile.FileHandle.seek
    with open_level(tmp_path / "a.tif", 0) as level:

        def watched(*arguments):
            locked.append(level._lock.locked())
            return seek(*arguments)

        monkeypatch.setattr(tifffile.FileHandle, "seek", watched)
        level.tile(0, 0)
    assert locked == [True]


def threads_while_streaming(paths):
    torch.set_num_threads(4)
    before = threading.active_count()
    return max(threading.active_count() - before for _ in iter_grid_patches(paths[0], 16))


def test_a_worker_starts_no_threads(small_slide):
    loader = torch.utils.data.DataLoader(
        [small_slide], num_workers=1, collate_fn=threads_while_streaming
    )
    assert list(loader) == [0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
@pytest.mark.parametrize("options", [{"threshold": 0}, {"num_patches": 2000, "sort_fn": "min"}])
def test_memory_on_a_very_wide_slide(tmp_path, options):
    shape = (768, 500_000, 3)  # one row of tiles is 366 MiB
    tile = jpeg_encode(np.full((256, 256, 3), 200, np.uint8))
    tiles = (tile for _ in range(3 * 1954))
    path = tmp_path / "wide.tif"
    tifffile.imwrite(path, tiles, shape=shape, dtype="u1", tile=(256, 256), compression="jpeg")
    assert bag_overhead_bytes(path, offset=(100, 100), **options) < 256 * 2**20
