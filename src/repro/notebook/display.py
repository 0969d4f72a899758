"""Show things under a cell. What is drawn from the scrubbed record is marked as safe to post."""

import html
import io
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure as Canvas

from repro.report.executed import PUBLIC
from repro.report.pages import to_html

# JupyterLab aligns cells to the right, which suits numbers but not sentences.
_LEFT = "<style>.repro td, .repro th {text-align: left !important}</style>"


def markdown(source: str, handle: DisplayHandle | None = None) -> None:
    page = f'{_LEFT}<div class="repro tex2jax_ignore mathjax_ignore">{to_html(source)}</div>'
    show = handle.update if handle else display
    show({"text/html": page, "text/plain": source}, raw=True, metadata=PUBLIC)


def status() -> DisplayHandle:
    """An empty place under the cell, for `markdown` to fill."""
    handle = DisplayHandle()
    handle.display({"text/plain": ""}, raw=True, metadata=PUBLIC)
    return handle


def picture(png: bytes, public: bool) -> None:
    display({"image/png": png}, raw=True, metadata=PUBLIC if public else None)


class Progress:
    """A bar under the cell, to be replaced by the result."""

    def __init__(self, total: int) -> None:
        self.handle, self._total, self._done = DisplayHandle(), total, 0
        self.handle.display(self._bar("starting"), raw=True, metadata=PUBLIC)

    def _bar(self, label: str) -> dict[str, str]:
        count = f"{self._done} of {self._total} trials, {label}"
        bar = f'<progress value="{self._done}" max="{self._total}"></progress> {html.escape(count)}'
        return {"text/html": bar, "text/plain": count}

    def clear(self) -> None:
        self.handle.update({"text/plain": ""}, raw=True, metadata=PUBLIC)

    def extend(self, trials: int) -> None:
        self._total += trials

    def advance(self, label: str) -> None:
        self._done += 1
        self.handle.update(self._bar(label), raw=True, metadata=PUBLIC)


def side_by_side(images: Mapping[str, Any]) -> bytes:
    """A PNG of 2-D grey or colour-last images. Of a 3-D volume it shows the middle axial slice."""
    canvas = Canvas((3 * len(images), 3.1), layout="constrained")
    for axes, (title, image) in zip(
        canvas.subplots(1, len(images), squeeze=False)[0], images.items(), strict=True
    ):
        pixels = np.asarray(image)
        if not (pixels.ndim == 2 or (pixels.shape[2:] == (3,) and pixels.dtype == np.uint8)):
            volume = pixels.reshape(-1, *pixels.shape[-3:])[0]
            pixels = np.rot90(volume[..., volume.shape[2] // 2])
        axes.imshow(pixels, cmap="gray")
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    png = io.BytesIO()
    canvas.savefig(png, format="png", dpi=90)
    return png.getvalue()


def tell(message: str) -> None:
    """For the user alone: `repro run` passes it to the terminal, and leaves it out of the run."""
    print(message, file=sys.stderr, flush=True)
