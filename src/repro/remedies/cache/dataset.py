"""The data set itself."""

import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import Timeout
from monai.data import Dataset
from rich.progress import track

from . import folder
from .codec import EncodingError
from .crops import read_crops
from .entry import Entry, building, open_entry, write_entry
from .fingerprint import FingerprintError
from .pipeline import Pipeline
from .sources import Sources, unchanged


class MappedCacheDataset(Dataset):
    """CacheDataset's samples, from memory-mapped files that workers and jobs share.

    Each item is cached when it is first read, or by `build`, and again if its files change. An
    item that can't be stored, on a full disk for one, is computed each time, with a warning.

    Args:
        data: the items, usually dictionaries of file names.
        transform: a Compose, or what Compose accepts. As in CacheDataset, the MONAI transforms
            before the first random one are cached, as they stand now: after editing one, make a
            new data set. If a random crop comes next, only the crop is read.
        cache_dir: where the files go. Any number of data sets and jobs can share it.
    """

    def __init__(
        self,
        data: Sequence[Any],
        transform: Sequence[Callable[..., Any]] | Callable[..., Any] | None,
        cache_dir: str | os.PathLike[str],
    ) -> None:
        super().__init__(data, transform)
        if not isinstance(cache_dir, str | os.PathLike) or cache_dir == "":
            raise TypeError(f"cache_dir is {cache_dir!r}; give the folder for the cache's files")
        self.cache_dir = Path(cache_dir).expanduser().absolute()
        if self.cache_dir.exists() and not self.cache_dir.is_dir():
            raise NotADirectoryError(f"cache_dir {self.cache_dir} is a file; give a folder")
        self.cache_dir.mkdir(parents=True, exist_ok=True)
        self._split: Pipeline | None = None
        self._pipeline()

    @property
    def cached_transforms(self) -> int:
        """How many of the pipeline's first transforms are cached."""
        return self._pipeline().cached

    def set_data(self, data: Sequence[Any]) -> None:
        """Serve other items. Unlike PersistentDataset's method, this deletes nothing."""
        self.data = data

    def build(self, *, num_workers: int = 1, progress: bool = True) -> "MappedCacheDataset":
        """Cache every item now, and raise if one can't be stored. Returns the data set.

        Jobs that call this at once share the work. Each of the `num_workers` threads holds one
        whole item in memory.
        """
        if num_workers < 1:
            raise ValueError(f"num_workers is {num_workers}; building needs at least one thread")
        pipeline = self._pipeline()
        if not pipeline.cached:
            return self
        self._refuse_edited()

        def store(index: int, wait: bool) -> None:
            item = self.data[index]
            path = self._path(item)
            if not folder.open_current(path):
                with suppress(Timeout), building(path, wait=wait):
                    self._store(item, path)

        pool = ThreadPoolExecutor(num_workers)
        try:
            # The first round leaves out what another job is building; the second waits for it.
            first_round = pool.map(partial(store, wait=False), range(len(self)))
            list(track(first_round, "Caching", len(self)) if progress else first_round)
            list(pool.map(partial(store, wait=True), range(len(self))))
        finally:
            pool.shutdown(cancel_futures=True)
            pipeline.note()
        return self

    def prune(self, *keep: "MappedCacheDataset") -> int:
        """Delete outdated entries, and return the bytes freed.

        Those are this data set's items as other pipelines or library versions cached them, any
        entry whose source files have changed or gone, and what killed builds left. Name in `keep`
        the data sets that use the same items under another pipeline.
        """
        in_use = []
        for dataset in (self, *keep):
            for index in range(len(dataset)):
                with suppress(FingerprintError):
                    in_use.append(dataset._path(dataset.data[index]))
        return folder.prune(self.cache_dir, in_use)

    def _transform(self, index: int) -> Any:
        pipeline, item = self._pipeline(), self.data[index]
        if not pipeline.cached:
            return self.transform(item)
        entry = self._entry(item)
        if entry is None:
            return pipeline.run_rest(pipeline.run_cached(item, Sources(self.cache_dir)))
        if (crop := pipeline.leading_crop()) is not None:
            following = pipeline.cached + 1
            last = following == len(self.transform.transforms)
            if (crops := read_crops(entry, crop, folder.derived, last=last)) is not None:
                return pipeline.run_from(crops, following)
        return pipeline.run_rest(entry.read())

    def _pipeline(self) -> Pipeline:
        if self._split is None or self._split.compose is not self.transform:
            # MONAI's constructor wraps a list or a function in a Compose.
            self.transform = Dataset([], self.transform).transform
            self._split = Pipeline(self.transform)
        return self._split

    def _path(self, item: Any) -> Path:
        return folder.entry_path(self.cache_dir, item, self._pipeline().key)

    def _entry(self, item: Any) -> Entry | None:
        """The item's entry, built if need be, or None if it can't be stored."""
        try:
            path = self._path(item)
            if entry := folder.open_current(path):
                return entry
            self._refuse_edited()
            try:
                self.cache_dir.mkdir(parents=True, exist_ok=True)
                with building(path):
                    return self._store(item, path)
            finally:
                self._pipeline().note()
        except (FingerprintError, EncodingError, OSError) as error:
            # The same text for every item, so that Python shows it once.
            reason = error.strerror or error if isinstance(error, OSError) else error
            warnings.warn(
                f"An item can't be cached in {self.cache_dir}, and is computed each time: {reason}",
                stacklevel=4,
            )
            return None

    def _store(self, item: Any, path: Path) -> Entry | None:
        if entry := folder.open_current(path):
            return entry  # Another builder held the lock.
        sources = Sources(self.cache_dir)
        value = self._pipeline().run_cached(item, sources)
        if not unchanged(sources.stamps, self.cache_dir):
            raise OSError("a source file changed while it was being read")
        write_entry(path, value, sources.stamps)
        return open_entry(path)

    def _refuse_edited(self) -> None:
        if self._pipeline().edited():
            raise FingerprintError(
                "a value that the cached transforms read has changed since the data set was "
                "made. Make a new data set."
            )
