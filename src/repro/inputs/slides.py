"""A user's own slides: found, checked, and described without naming them."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from repro.errors import InputError
from repro.inputs.files import find_files
from repro.remedies.slides.level import open_level

SUFFIXES = (".svs", ".tif", ".tiff", ".ndpi", ".scn", ".bif", ".btf")
_ENTRY = re.compile(r"([1-9]\d*)x([1-9]\d*):([1-9]\d*)")


def slide_shape(path: Path, level: int = 0) -> tuple[int, int]:
    """The level's rows and columns, once it is known to be whole, decodable and 8-bit colour."""
    try:
        with open_level(path, level) as stored:
            stored.tile(0, 0)
    except (ValueError, OSError) as error:
        raise InputError(f"slides: {error}") from error
    if stored.channels not in (3, 4) or stored.dtype != "uint8":
        raise InputError(
            f"slides: {path} has {stored.channels} channel(s) of {stored.dtype}, but MONAI's slide "
            "readers take 8-bit RGB. If it is a mask, leave it out with a glob such as '*.svs'"
        )
    return stored.shape


def find_slides(slides: str) -> list[Path]:
    """The checked slides in a file, folder or glob."""
    paths = find_files(slides, SUFFIXES, "slides")
    for path in paths:
        slide_shape(path)
    return paths


def describe_slides(paths: Iterable[Path]) -> str:
    """A comma-separated list of `ROWSxCOLUMNS:COUNT`, which `shapes_like` reads back."""
    shapes = Counter(map(slide_shape, paths))
    return ",".join(f"{rows}x{columns}:{count}" for (rows, columns), count in shapes.items())


def shapes_like(description: str) -> list[tuple[int, int]]:
    shapes = []
    for entry in description.split(","):
        match = _ENTRY.fullmatch(entry.strip())
        if not match:
            raise InputError(f"like: {entry!r} is not of the form 30000x40000:2")
        rows, columns, count = map(int, match.groups())
        shapes += [(rows, columns)] * count
    return shapes


def summary(shapes: Sequence[tuple[int, int]]) -> str:
    rows, columns = max(shapes, key=math.prod)
    count = f"{len(shapes)} slide{'s' * (len(shapes) != 1)}"
    return f"{count} of {'up to ' * (len(set(shapes)) > 1)}{rows:,}×{columns:,} pixels"
