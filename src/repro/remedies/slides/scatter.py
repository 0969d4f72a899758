"""The one hot loop: copy a decoded tile into the patches that show it, channels first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from repro.remedies.compiling import compiled


@compiled()
def scatter(
    tile: NDArray[Any],
    top: int,
    left: int,
    rows: NDArray[np.int64],
    spans: NDArray[np.int64],
    patches: NDArray[Any],
    sums: NDArray[Any],
    summed: bool,
) -> None:
    """Copy from the tile at (top, left), and if `summed`, add what was copied to `sums`.

    `rows` and `spans` are an `Axis`'s `sources` and `spans`.
    """
    height, width, channels = tile.shape
    pixels = tile.reshape(-1)
    for span in range(len(spans)):
        patch, start, source, length = spans[span]
        first = max(source, left)
        count = min(source + length, left + width) - first
        if count <= 0:
            continue
        x = start + first - source
        total = sums[patch]
        for y in range(len(rows)):
            if not top <= rows[y] < top + height:
                continue
            at = ((rows[y] - top) * width + first - left) * channels
            line = pixels[at : at + count * channels]
            if channels == 3:  # a fixed stride lets the compiler use vector shuffles
                red = patches[patch, 0, y, x : x + count]
                green = patches[patch, 1, y, x : x + count]
                blue = patches[patch, 2, y, x : x + count]
                for i in range(count):
                    red[i], green[i], blue[i] = line[3 * i], line[3 * i + 1], line[3 * i + 2]
            else:
                for channel in range(channels):
                    for i in range(count):
                        patches[patch, channel, y, x + i] = line[i * channels + channel]
            if summed:
                for i in range(len(line)):
                    total += line[i]
        sums[patch] = total


# Loaded now, so that forked workers share the 8-bit version instead of each loading it each epoch.
scatter.compile("(u1[:, :, ::1], i8, i8, i8[::1], i8[:, ::1], u1[:, :, :, ::1], i8[::1], b1)")
