"""One stored level of a TIFF-based slide, checked whole and then decoded a tile at a time."""

import math
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile.tifffile import jpeg_decode_colorspace

MAX_TILE_BYTES = 96 * 2**20
RAW_STRIP_BYTES = 2**20
FORMATS = "TIFF-based slides (SVS, NDPI, OME-TIFF, Philips or generic TIFF)"
CONVERT = "`vips tiffsave IN OUT.tif --tile --pyramid --bigtiff` converts other images"
JPEG_END = b"\xff\xd9"


@contextmanager
def open_level(path: str | os.PathLike[str], level: int) -> Iterator["Level"]:
    with ExitStack() as stack:
        file = stack.enter_context(open(path, "rb"))  # noqa: PTH123
        try:
            tiff = stack.enter_context(tifffile.TiffFile(file))
            _check_whole(tiff)
            # Labels and overviews are series too, and some scanners store them first.
            levels = max(tiff.series, key=lambda series: series.size).levels
        except Exception as error:  # tifffile raises all sorts on a malformed header
            raise ValueError(
                f"cannot read {path}: {error}. It is truncated, damaged or in an unsupported "
                f"format. Only {FORMATS} are read; {CONVERT}."
            ) from error
        if not isinstance(level, int | np.integer) or not 0 <= level < len(levels):
            raise ValueError(f"level={level!r}, but {path} stores levels 0 to {len(levels) - 1}")
        yield Level(path, tiff, levels[level])


def _check_whole(tiff: Any) -> None:
    """Refuse a file that was cut short, of which tifffile would read what is left."""
    file = tiff.filehandle
    pages = list(tiff.pages)
    file.seek(tiff.pages.next_page_offset)
    (following,) = struct.unpack(tiff.tiff.offsetformat, file.read(tiff.tiff.offsetsize))
    if following or not pages:
        raise ValueError("its list of images breaks off")
    for page in pages.copy():
        stored = list(page.pages or ())
        if len(stored) != len(page.subifds or ()):
            raise ValueError("some of its levels are missing")
        pages += stored
    for page in pages:
        end = np.add(page.dataoffsets, page.databytecounts).max(initial=0)
        if end > file.size:
            raise ValueError(f"it has {file.size:,} bytes, but its tiles run to byte {end:,}")


class Level:
    """Strips count as tiles here. `tile` may be called from several threads."""

    def __init__(self, path: str | os.PathLike[str], tiff: Any, series: Any) -> None:
        self.path = path
        self._file = tiff.filehandle
        self._lock = threading.Lock()
        self._key = key = series.keyframe
        # tifffile reads the file to choose a decoder, so that must happen before any thread does.
        self._decoder = key.decode
        self._is_jpeg = key.compression == tifffile.COMPRESSION.JPEG and key.jpegheader is None
        self._is_rgb_jpeg = self._is_jpeg and key.shaped[-1] == 3 and key.bitspersample == 8
        self._colours = jpeg_decode_colorspace(
            key.photometric, key.planarconfig, key.extrasamples, key.is_jfif
        )
        pages = list(series.pages)
        if series.axes not in ("YX", "YXS", "SYX", "CYX") or series.dtype.kind not in "uif":
            raise self._unsupported(f"it holds {series.dtype} with axes {series.axes}")
        if series.dtype == np.float16:
            raise self._unsupported("it holds float16")
        if any(page is None or page.parent is not tiff for page in pages):
            raise self._unsupported("some of its channels are in other files")

        self.dtype: np.dtype[Any] = series.dtype
        self.shape: tuple[int, int] = (key.imagelength, key.imagewidth)
        self.channels: int = key.samplesperpixel * len(pages)
        separate = key.shaped[0]
        self._row_bytes = key.imagewidth * key.shaped[-1] * self.dtype.itemsize
        # An uncompressed image is often one strip, but any part of it can be read alone.
        self._raw = key.is_final and not key.is_tiled
        if self._raw:
            self.tile_shape = (math.ceil(RAW_STRIP_BYTES / self._row_bytes), key.imagewidth)
        elif key.is_tiled:
            self.tile_shape = (key.tilelength, key.tilewidth)
        else:
            self.tile_shape = (key.rowsperstrip, key.imagewidth)
        self.tile_bytes: int = math.prod(self.tile_shape) * self.channels * self.dtype.itemsize
        if self.tile_bytes > MAX_TILE_BYTES:
            raise self._unsupported(f"it is compressed in pieces of {self.tile_shape} pixels")

        down, self._across = (-(-n // t) for n, t in zip(self.shape, self.tile_shape, strict=True))
        self._per_plane = down * self._across
        self._planes = [(page, plane) for page in pages for plane in range(separate)]
        for page in pages:
            if len(page.dataoffsets) < math.prod(key.chunked) or not any(page.databytecounts):
                raise ValueError(f"{path} is truncated or damaged: its tiles are not listed")

    def _unsupported(self, why: str) -> ValueError:
        return ValueError(
            f"{self.path} is unsupported: {why}. A slide is one tiled 2-D image; {CONVERT}."
        )

    def tile(self, row: int, column: int) -> NDArray[Any]:
        """The tile's pixels, as (height, width, channels). Those beyond the level mean nothing."""
        try:
            planes = [self._decode(page, plane, row, column) for page, plane in self._planes]
        except (ValueError, RuntimeError) as error:  # each codec has its own RuntimeError
            raise ValueError(
                f"cannot decode tile ({row}, {column}) of {self.path}: {error}. "
                "The file is damaged, or its compression is unsupported."
            ) from error
        pixels = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=-1)
        return np.ascontiguousarray(pixels, self.dtype)

    def _decode(self, page: Any, plane: int, row: int, column: int) -> NDArray[Any]:
        key = self._key
        if self._raw:
            top = row * self.tile_shape[0]
            height = min(self.tile_shape[0], self.shape[0] - top)
            start = page.dataoffsets[0] + (plane * self.shape[0] + top) * self._row_bytes
            data = self._read(start, height * self._row_bytes)
            stored = self.dtype.newbyteorder(key.parent.byteorder)
            return np.frombuffer(data, stored).reshape(height, self.shape[1], -1)

        index = plane * self._per_plane + row * self._across + column
        start, size = page.dataoffsets[index], page.databytecounts[index]
        if not start or not size:  # scanners leave out the tiles that they did not scan
            return np.full((*self.tile_shape, key.shaped[-1]), key.nodata, self.dtype)
        data = self._read(start, size)
        # libjpeg fills the rest of an unfinished tile with grey. NDPI's tiles have no end mark.
        if self._is_jpeg and data.rfind(JPEG_END) < 0:
            raise ValueError("its JPEG data breaks off")
        height, width = self.tile_shape
        # A tile on the edge may be stored smaller than the others.
        inside = (row + 1) * height <= self.shape[0] and (column + 1) * width <= self.shape[1]
        if self._is_rgb_jpeg and inside:
            return self._decode_rgb_jpeg(data, page.jpegtables)
        decoded = self._decoder(data, index, jpegtables=page.jpegtables, jpegheader=key.jpegheader)
        pixels: NDArray[Any] = decoded[0][0]
        return pixels

    def _decode_rgb_jpeg(self, data: bytes, tables: bytes | None) -> NDArray[Any]:
        """Decode as tifffile does, but into memory that is deliberately not aligned.

        Given aligned memory, libjpeg-turbo writes past the processor's cache, and a decode then
        takes about 1.4 times as long. tifffile's own buffers are aligned or not by chance.
        """
        pixels = np.empty(math.prod(self.tile_shape) * 3 + 8, np.uint8)[8:]
        stored, wanted = self._colours
        return imagecodecs.jpeg_decode(
            data,
            tables=tables,
            colorspace=stored,
            outcolorspace=wanted,
            out=pixels.reshape(*self.tile_shape, 3),
        )

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            data: bytes = self._file.read(size)
        if len(data) < size:
            raise ValueError("the file was truncated while being read")
        return data
