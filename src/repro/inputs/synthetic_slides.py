"""A synthetic whole slide: stained tissue on glass, as a tiled JPEG pyramid.

Each tile of each level is drawn on its own, from a small repeating texture and a coarse map of
how much tissue lies where, so that memory does not grow with the slide.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from repro.errors import InputError
from repro.inputs.store import generated

VERSION = 1  # raise when the pixels change, so that older files are not reused
TILE_PX = 256
JPEG_QUALITY = 80
PIXELS_PER_CM = 20_000
TISSUE_FRACTION = 0.4
SHRINKS = (1, 4, 16, 64)
MAP_CELL_PX = 64
# Divisible by every shrink, but not by the tile, so that the texture drifts against the tiles.
TEXTURE_PX = 1472
GLASS_RGB = np.array([243, 242, 244], np.float32)
# Optical density of each stain in red, green and blue.
EOSIN = np.array([0.12, 0.75, 0.32], np.float32)
HAEMATOXYLIN = np.array([0.95, 1.15, 0.5], np.float32)

Floats = NDArray[np.float32]


def synthetic_slide(shape: Sequence[int], seed: int = 0) -> Path:
    """The path of a slide of (rows, columns) pixels, which is written on first use.

    Tissue covers 40% of it, and the file holds about 1.1 bits a pixel, as TCGA's slides do.
    """
    if np.shape(shape) != (2,) or not all(side == int(side) and side >= 1 for side in shape):
        raise InputError(f"shape={shape!r}: give a slide's rows and columns, such as (8192, 8192)")
    rows, columns = map(int, shape)
    name = f"slides/v{VERSION}-{rows}x{columns}-seed{seed}.tif"
    return generated(name, lambda path: _write(path, (rows, columns), seed))


def disk_bytes(shapes: Iterable[Sequence[int]]) -> int:
    """A little more than such slides take."""
    return sum(map(math.prod, shapes)) // 6


def _write(path: Path, shape: tuple[int, int], seed: int) -> None:
    import tifffile  # optional, and only needed here

    random = np.random.default_rng(seed)
    tissue = _tissue_map(shape, random)
    glass, stain = _textures(random)
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for shrink in SHRINKS:
            if shrink > 1 and min(shape) // shrink < TILE_PX:
                break
            size = (shape[0] // shrink, shape[1] // shrink)
            writer.write(
                _tiles(size, shrink, tissue, _shrunk(glass, shrink), _shrunk(stain, shrink)),
                shape=(*size, 3),
                dtype=np.uint8,
                tile=(TILE_PX, TILE_PX),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": JPEG_QUALITY},
                resolution=(PIXELS_PER_CM / shrink,) * 2,
                resolutionunit="centimeter",
                subfiletype=int(shrink > 1),
                metadata=None,
                maxworkers=1,
            )


def _noise(shape: tuple[int, int], random: np.random.Generator, *blur_px: float) -> Floats:
    """Smooth noise of unit variance, whose opposite edges join."""
    spectrum = fft.rfft2(random.standard_normal(shape, np.float32))
    spectrum = ndimage.fourier_gaussian(spectrum, np.broadcast_to(blur_px, 2), n=shape[1])
    spectrum[0, 0] = 0
    noise: Floats = fft.irfft2(spectrum, shape).astype(np.float32)
    noise /= noise.std()
    return noise


def _tissue_map(shape: tuple[int, int], random: np.random.Generator) -> Floats:
    """Thickness on a coarse grid: 0 on glass, about 1 in a few ragged pieces of tissue."""
    rows, columns = (max(math.ceil(side / MAP_CELL_PX) + 1, 8) for side in shape)
    cells, short = (rows, columns), min(rows, columns)
    height = _noise(cells, random, short / 12) + 0.25 * _noise(cells, random, short / 60)
    height += 0.06 * _noise(cells, random, 1.5)
    # Sections are mounted away from the edges of the glass.
    y, x = np.ix_(np.linspace(-1, 1, rows), np.linspace(-1, 1, columns))
    height -= 2.5 * (y**4 + x**4)
    inside = height > np.quantile(height, 1 - TISSUE_FRACTION)
    thickness = np.clip(0.85 + 0.13 * _noise(cells, random, 3), 0.4, 1.15)
    return np.asarray(inside * thickness, np.float32)


def _textures(random: np.random.Generator) -> tuple[Floats, Floats]:
    """The light through bare glass, and how much of it a thickness of 1 takes away."""
    shape = (TEXTURE_PX, TEXTURE_PX)

    def noise(*blur_px: float) -> Floats:
        return _noise(shape, random, *blur_px)

    crowding = noise(70)
    fibres = np.where(noise(90) > 0, noise(1.2, 7), noise(7, 1.2))
    filled = np.clip(3 * (noise(22) + 0.2 * noise(4) + 1.3), 0, 1)
    eosin = filled * np.clip(0.8 + 0.22 * fibres + 0.15 * noise(12) + 0.13 * noise(0.7), 0, None)
    nuclei = np.clip(4 * (noise(4.5) + 0.35 * crowding - 1.25), 0, 1)
    haematoxylin = filled * (0.1 + nuclei * np.clip(0.85 + 0.25 * noise(1), 0, None))
    density = eosin[..., None] * EOSIN + haematoxylin[..., None] * HAEMATOXYLIN
    glass = GLASS_RGB + (1.2 * noise(0.8) + 0.6 * noise(150))[..., None]
    return glass, glass * (1 - np.exp(-density))


def _shrunk(texture: Floats, shrink: int) -> Floats:
    """The texture at a level, continued far enough that a tile may start anywhere in it."""
    side = TEXTURE_PX // shrink
    small = texture.reshape(side, shrink, side, shrink, 3).mean(axis=(1, 3))
    wrapped = np.pad(small, [(0, TILE_PX), (0, TILE_PX), (0, 0)], "wrap")
    return np.asarray(wrapped, np.float32)


def _tiles(
    size: tuple[int, int], shrink: int, tissue: Floats, glass: Floats, stain: Floats
) -> Iterator[NDArray[np.uint8]]:
    period = TEXTURE_PX // shrink
    bare = glass.clip(0, 255).astype(np.uint8)
    centres = (np.arange(TILE_PX) + 0.5) * shrink / MAP_CELL_PX
    for top in range(0, size[0], TILE_PX):
        band = _interpolated(tissue, centres + top * shrink / MAP_CELL_PX).T.copy()
        for left in range(0, size[1], TILE_PX):
            y, x = top % period, left % period
            window = np.s_[y : y + TILE_PX, x : x + TILE_PX]
            across = centres + left * shrink / MAP_CELL_PX
            if not band[int(across[0]) : int(across[-1]) + 2].any():
                yield bare[window]
                continue
            thickness = _interpolated(band, across).T
            # Tissue ends abruptly, halfway between two cells of the map.
            thickness *= np.clip(8 * thickness - 2.5, 0, 1)
            pixels = np.stack([thickness] * 3, axis=-1) * stain[window]
            np.subtract(glass[window], pixels, out=pixels)
            yield pixels.clip(0, 255, out=pixels).astype(np.uint8)


def _interpolated(values: Floats, positions: NDArray[Any]) -> Floats:
    """The rows of `values` at fractional positions."""
    before = np.minimum(positions.astype(int), len(values) - 2)
    weight = np.minimum(positions - before, 1).astype(np.float32)[:, None]
    blended: Floats = values[before] * (1 - weight) + values[before + 1] * weight
    return blended
