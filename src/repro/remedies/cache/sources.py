"""The files that a cached result was made from, and whether they have changed since.

They are found in two ways, as neither is enough. Paths named in the data cover readers written
in C++. Python's audit events cover files whose names a transform works out for itself.
"""

import hashlib
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from .libraries import INSTALL_FOLDERS

# How a path is watched: with everything below it, or only as a list of names.
CONTENTS, LISTING = "contents", "listing"
Stamps = list[tuple[str, str, str]]

_NOT_DATA = (*INSTALL_FOLDERS, "/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/tty")
_DATA_FILE = re.compile(r"^(?:ElementDataFile *=|data ?file *:) *(.+?)\s*$", re.MULTILINE | re.I)
_recording: ContextVar["Sources | None"] = ContextVar("recording", default=None)


def unchanged(stamps: Stamps, cache_dir: Path) -> bool:
    return all(_stamp(how, path, cache_dir) == stamp for how, path, stamp in stamps)


class Sources:
    """The files behind one item, each stamped before it is read."""

    def __init__(self, cache_dir: Path) -> None:
        self._cache_dir = cache_dir
        self._stamps: dict[tuple[str, str], str] = {}
        self._written: set[str] = set()

    @property
    def stamps(self) -> Stamps:
        # A transform's own logs and temporary files are not its inputs.
        pairs = self._stamps.items()
        return [(how, path, stamp) for (how, path), stamp in pairs if path not in self._written]

    def add_named(self, value: Any, *, folders: bool = True) -> None:
        """Watch each existing path among the strings in `value`."""
        for text in _texts(value):
            path = os.path.expanduser(text)  # noqa: PTH111 - Path raises on "~text"
            if os.path.isfile(path) or (folders and os.path.isdir(path)):  # noqa: PTH112, PTH113
                for part in (path, *_companions(Path(path))):
                    self._add(CONTENTS, str(part))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Watch the files that this thread opens and the folders that it lists."""
        _install_hook()
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def _add(self, how: str, path: str) -> None:
        if (how, path) in self._stamps:
            return
        token = _recording.set(None)
        try:
            for _, status in _walk(path, self._cache_dir) if how == CONTENTS else ():
                _let_clock_tick(status)
            self._stamps[how, path] = _stamp(how, path, self._cache_dir)
        finally:
            _recording.reset(token)

    def _heard(self, event: str, arguments: tuple[Any, ...]) -> None:
        if isinstance(arguments[0], int):
            return
        path = os.fsdecode(arguments[0] or ".")
        if path.startswith(_NOT_DATA):
            return
        if event != "open":
            self._add(LISTING, path)
        elif arguments[2] & (os.O_WRONLY | os.O_CREAT):
            self._written.add(path)
        elif not os.path.isdir(path):  # noqa: PTH112
            self._add(CONTENTS, path)


@cache
def _install_hook() -> None:
    events = frozenset({"open", "os.listdir", "os.scandir"})

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and (sources := _recording.get()) is not None:
            # Imports and warnings read code, which the fingerprint covers.
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith(("importlib", "_frozen_importlib", "tokenize", "zipimport")):
                sources._heard(event, arguments)

    sys.addaudithook(hook)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        # "." and "/" are far more often separators than inputs.
        if (text := os.fsdecode(value)).strip("./~"):
            yield text
    elif isinstance(value, Mapping | list | tuple | set):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(part)


def _companions(path: Path) -> Iterable[Path]:
    """The other files of a format that keeps its header apart from its voxels."""
    if pair := re.fullmatch(r"(.*)\.(?:hdr|img)(\.gz)?", path.name):
        endings = ("hdr", "img", "hdr.gz", "img.gz", "mat")
        return [path.with_name(f"{pair[1]}.{ending}") for ending in endings]
    if path.suffix.lower() in (".mhd", ".nhdr") and path.is_file():
        named = _DATA_FILE.search(path.read_text(errors="replace"))
        if named and named[1].upper() != "LOCAL":
            voxels = path.parent / named[1]
            # Otherwise the header gives a list or a pattern of files.
            return [voxels if voxels.is_file() else path.parent]
    return []


def _walk(path: str, cache_dir: Path) -> Iterator[tuple[str, os.stat_result]]:
    """The status of a file, or of each file below a folder, links followed."""
    pending, visited = [path], set()
    while pending:
        name = pending.pop()
        try:
            status = os.stat(name)  # noqa: PTH116 - runs for every file of every sample
            if not stat.S_ISDIR(status.st_mode):
                yield name, status
            elif (place := (status.st_dev, status.st_ino)) not in visited:
                visited.add(place)
                if not os.path.samestat(status, cache_dir.stat()):
                    pending += sorted(entry.path for entry in os.scandir(name))
        except (OSError, ValueError):
            continue  # Absence is a state too: it differs from any stamp of a present file.


def _stamp(how: str, path: str, cache_dir: Path) -> str:
    facts: list[Any]
    if how == LISTING:
        facts = sorted(os.listdir(path)) if os.path.isdir(path) else []  # noqa: PTH112, PTH208
    else:
        # The change time exposes a rewrite that restored the size and the modification time.
        facts = [
            (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            for name, status in _walk(path, cache_dir)
        ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def _let_clock_tick(status: os.stat_result) -> None:
    """Wait until another write would get a later time: file systems' clocks are coarse."""
    tick_s = 2.0 if status.st_ctime_ns % 10**9 == 0 else 0.02
    age_s = time.time() - status.st_ctime
    if abs(age_s) < tick_s:
        time.sleep(tick_s - age_s)
