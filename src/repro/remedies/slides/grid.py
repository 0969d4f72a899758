"""Where GridPatch puts its patches along one axis, and which pixels each one shows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .options import Options

CONSTANT = -1


class Axis:
    def __init__(self, extent: int, options: Options, axis: int) -> None:
        wanted, offset = options.patch_size[axis], options.offset[axis]
        self.size: int = min(wanted or extent, extent)
        self._margin = self.size if wanted and options.pad_mode else 0
        step = round(self.size * (1.0 - options.overlap[axis])) if wanted else extent
        if step < 1:
            raise ValueError(
                f"overlap={options.overlap[axis]} leaves patches of {self.size} pixels less than "
                "a pixel apart; lower it"
            )
        last = extent - 1 if options.pad_mode else extent - self.size
        if not -self._margin <= offset <= last:
            raise ValueError(
                f"offset={options.offset} puts the first patch outside a level of {extent} "
                f"{('rows', 'columns')[axis]}; with these options it can be {-self._margin} to "
                f"{last}"
            )
        if not wanted:
            self.size -= offset
        self.starts: NDArray[np.int64] = np.arange(offset, last + 1, step, dtype=np.int64)
        self._inside = (self.starts >= 0) & (self.starts + self.size <= extent)

        # Padding the pixels' positions, instead of the pixels, gives every mode at no cost.
        mode: Any = options.pad_mode or "constant"
        fill: Any = {"constant_values": CONSTANT} if mode == "constant" else {}
        self._sources = np.pad(np.arange(extent, dtype=np.int64), self._margin, mode, **fill)

    def sources(self, patch: int) -> NDArray[np.int64]:
        """For each pixel of a patch, its position in the level, or CONSTANT."""
        first = self.starts[patch] + self._margin
        return self._sources[first : first + self.size]

    def spans(self, patches: range) -> NDArray[np.int64]:
        """Stretches of consecutive pixels, as rows of (patch, start in it, source, length)."""
        found: list[tuple[int, int, int, int]] = []
        for number, patch in enumerate(patches):
            sources = self.sources(patch)
            if self._inside[patch]:
                found.append((number, 0, sources[0], self.size))
                continue
            real = sources != CONSTANT
            follows = np.r_[False, real[:-1] & (np.diff(sources) == 1)]
            firsts = np.flatnonzero(~follows).tolist()
            found += [
                (number, first, sources[first], end - first)
                for first, end in zip(firsts, [*firsts[1:], self.size], strict=True)
                if real[first]
            ]
        return np.array(found, np.int64).reshape(-1, 4)
