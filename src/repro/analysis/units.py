"""Numbers as a reader wants them: three figures and a unit. NaN reads "not available"."""

import math
from collections.abc import Callable

NOT_AVAILABLE = "not available"
MIB, GIB = 2**20, 2**30

Format = Callable[[float], str]


def number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return NOT_AVAILABLE
    if value == int(value) or abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def _scaled(value: float | None, *units: tuple[float, str]) -> str:
    if value is None or not math.isfinite(value):
        return NOT_AVAILABLE
    size, name = next((unit for unit in units if abs(value) >= unit[0]), units[-1])
    return f"{number(value / size)} {name}"


def seconds(value: float | None) -> str:
    return "0 s" if value == 0 else _scaled(value, (1, "s"), (1e-3, "ms"), (1e-6, "µs"))


def size(value: float | None) -> str:
    return _scaled(value, (GIB, "GiB"), (MIB, "MiB"), (1024, "KiB"), (1, "B"))


def percent(share: float | None) -> str:
    return NOT_AVAILABLE if share is None or not math.isfinite(share) else f"{share:z.0%}"


def times(ratio: float | None) -> str:
    return _scaled(ratio, (1, "×")).replace(" ×", "×")
