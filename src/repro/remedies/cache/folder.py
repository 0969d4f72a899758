"""The cache's folder: what each file is called, and which files may be deleted."""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from .entry import SUFFIX, Entry, building, is_ours, open_entry, write_entry
from .fingerprint import Fingerprinter
from .sources import unchanged
from .tiles import Array

# ITEM-PIPELINE for an entry, and ITEM-PIPELINE-BUILD-SETTINGS for an array derived from one.
_NAME = re.compile(
    r"(?P<file>(?P<entry>(?P<item>[0-9a-f]{32})-[0-9a-f]{32})"
    rf"(-(?P<build>[0-9a-f]{{16}})-[0-9a-f]{{32}})?{re.escape(SUFFIX)})"
    r"(?P<unfinished>\.lock|\.[0-9a-f]{16}\.partial)?"
)


def _short(value: Any) -> str:
    return hashlib.sha256(Fingerprinter()(value).encode()).hexdigest()[:32]


def entry_path(folder: Path, item: Any, pipeline_key: str) -> Path:
    return folder / f"{_short(item)}-{pipeline_key[:32]}{SUFFIX}"


def open_current(path: Path) -> Entry | None:
    """The entry, unless it is missing, damaged or older than one of its source files."""
    entry = open_entry(path)
    return entry if entry and unchanged(entry.stamps, path.parent) else None


def derived(entry: Entry, settings: Any, compute: Callable[[], Array]) -> Array:
    """An array worked out from one build of an entry, and kept in a file of its own.

    Pipelines that differ only after the cached part can then share the entry.
    """
    path = entry.path.with_stem(f"{entry.path.stem}-{entry.build_id}-{_short(settings)}")
    stored = open_entry(path)
    array: Array = stored.read() if stored else compute()
    if not stored:
        # It can be computed again, so a full or read-only disk only costs time.
        with suppress(OSError), building(path, wait=False):
            write_entry(path, array, [])
    return array


def prune(folder: Path, in_use: Iterable[Path]) -> int:
    """Delete what is outdated, given the entries in use, and return the bytes freed."""
    names = {path.name for path in in_use}
    items = {name.partition("-")[0] for name in names}
    found = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if (name := _NAME.fullmatch(path.name)) and is_ours(path):
                found.append((path, name, path.stat().st_size))
    for path, name, _ in found:
        # A live builder holds its lock. Taking a dead one's clears away its unfinished file.
        with suppress(Timeout), building(folder / name["file"], wait=False):
            owner = name["entry"] + SUFFIX
            superseded = name["item"] in items and owner not in names
            entry = None if superseded else open_current(folder / owner)
            outdated = entry is None or name["build"] not in (None, entry.build_id)
            if outdated and not name["unfinished"]:
                path.unlink(missing_ok=True)
    return sum(size_bytes for path, _, size_bytes in found if not path.exists())
