"""Take paths and names out of text that will be posted. A medical file's name is a patient's."""

import contextlib
import getpass
import json
import re
import socket
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent.parent
_PATH = r"(?<![\w$:/.<})\]*])(?:~|\.\.?)?/(?!dev/shm|proc/|sys/)[^\s'\"`,;)/=][^\s'\"`,;)]*"
_SUFFIX = r"nii(?:\.gz)?|nrrd|nhdr|mh[ad]|dcm|svs|ndpi|scn|bif|btf|mrxs|tiff?|np[yz]|h5|hdf5"
_FILE = rf"(?<![^\s'\"`(=])[^\s'\"`(=]*\w\.(?:{_SUFFIX})\b"
# Between quotes, a path ends at the quote and not at a space.
_QUOTED = rf"(?<=['\"])(?:{_PATH}[^'\"\n]*|[^'\"\n]{{0,500}}\w\.(?:{_SUFFIX}|png|jpe?g))(?=['\"])"


def texts(value: object) -> Iterator[str]:
    """The strings and paths in a value, however it nests them."""
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, Iterable):
        for item in value.items() if isinstance(value, dict) else value:
            yield from texts(item)


def shipped_notebooks() -> Path:
    """`notebooks/` of the clone, or its copy in the wheel."""
    packaged = _PACKAGE / "notebooks"
    return packaged if packaged.is_dir() else _PACKAGE.parent.parent / "notebooks"


def private_cells(cells: Iterable[dict[str, Any]]) -> Iterator[bool]:
    """Whether each cell is the user's own: one after a cell tagged `private`, up to a heading."""
    inside = False
    for cell in cells:
        opens = "private" in cell["metadata"].get("tags", ())
        if cell["cell_type"] == "markdown" and "".join(cell["source"]).startswith("## "):
            inside = False
        yield inside
        inside = inside or opens


def _shipped_text(path: Path) -> str:
    """A notebook may be edited and run in place, and what its user typed is not the product's."""
    cells = json.loads(path.read_bytes())["cells"]
    kept = [
        cell["source"]
        for cell, private in zip(cells, private_cells(cells), strict=True)
        if not private and "parameters" not in cell["metadata"].get("tags", ())
    ]
    return re.sub(f"{_QUOTED}|{_PATH}|{_FILE}", "", "\n".join(map("".join, kept)), flags=re.I)


@cache
def _own_code() -> str:
    code = [file.read_text("utf-8") for kind in ("*.py", "*.j2") for file in _PACKAGE.rglob(kind)]
    return " ".join(code).lower()


@cache
def _own_words() -> frozenset[str]:
    notebooks = " ".join(map(_shipped_text, shipped_notebooks().glob("*.ipynb"))).lower()
    return frozenset(re.findall(r"\w+", f"{_own_code()} {notebooks}"))


class Scrubber:
    """Replaces any absolute path or image file's name, the user's and host's names, and every part
    of the paths given to `hide`.

    A word that the product itself prints, such as "data" or "image", is left alone: it gives
    nothing away, and replacing it would garble the report.
    """

    def __init__(self) -> None:
        self._whole: set[str] = set()
        self._parts: set[str] = set()
        self._patterns: list[re.Pattern[str]] | None = None
        self._done: dict[str, str] = {}
        self.hide([Path.cwd(), Path.home(), socket.gethostname()])
        with contextlib.suppress(KeyError, OSError):  # A container's uid may have no name.
            self.hide([getpass.getuser()])

    def hide(self, paths: Iterable[object]) -> None:
        for path in map(Path, texts(paths)):
            if len(path.parts) > 1:
                self._whole.add(str(path))
            for part in path.parts:
                self._parts.update((part, part.partition(".")[0], *re.findall(r"[^\W_]{4,}", part)))
        self._patterns = None
        self._done.clear()

    def _compile(self) -> list[re.Pattern[str]]:
        def telling(part: str) -> bool:
            names_something = re.search(r"[^\W\d_]|\d{5}", part) and len(part) > 2
            return bool(names_something) and part.lower() not in _own_words()

        def any_of(texts: Iterable[str]) -> str:
            return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"

        given = rf"(?<!\w)(?:{any_of(self._whole)})[^\s'\"`,;)]*"
        return [
            re.compile(f"{_QUOTED}|{given}|{_PATH}|{_FILE}", re.I),
            re.compile(rf"(?<![^\W_])(?:{any_of(filter(telling, self._parts))})(?![^\W_])", re.I),
        ]

    def __call__(self, text: str) -> str:
        if text not in self._done:
            paths, parts = self._patterns = self._patterns or self._compile()
            clean = paths.sub(lambda m: m[0] if _is_own(m[0]) else "<path>", text)
            self._done[text] = parts.sub("<name>", clean)
        return self._done[text]


def _is_own(path: str) -> bool:
    return f'"{path.lower()}' in _own_code()
