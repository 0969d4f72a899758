"""The wrapper that users and Lightning see."""

import copy
import functools
import threading
from typing import Any

from torch.utils.data import DataLoader

from ..transport.buffers import Mappings
from ..transport.receiving import ReceivingIterator
from .collation import SharingCollate

_SAMPLING = ("sampler", "batch_sampler", "batch_size", "drop_last")


class SharedBatchLoader(DataLoader[Any]):
    """Yield the batches of `loader`, in its order, without fresh shared memory for each.

    A batch, or any view of it, is never overwritten while you hold it. Buffers live as long as the
    workers do, so short epochs gain most with `persistent_workers=True`. A loader without worker
    processes has nothing to move, and runs as it is.

    Args:
        loader: A PyTorch, MONAI or TorchIO loader. Its settings are read now, and it is left
            unchanged.
        resampling: How Lightning puts its own sampler in. Give your settings to `loader`.
    """

    loader: DataLoader[Any]

    def __init__(self, loader: DataLoader[Any], **resampling: Any) -> None:
        if not isinstance(loader, DataLoader):
            raise TypeError(
                f"SharedBatchLoader wraps a DataLoader, not a {type(loader).__name__}. "
                "Write SharedBatchLoader(DataLoader(dataset, num_workers=...))."
            )
        if resampling and "sampler" not in resampling:
            raise TypeError(f"Give {', '.join(resampling)} to the loader that is wrapped.")
        wrapped: DataLoader[Any] = (
            loader.loader if isinstance(loader, SharedBatchLoader) else loader
        )
        if type(wrapped)._get_iterator is not DataLoader._get_iterator:
            raise TypeError(
                f"{type(wrapped).__name__} runs its workers in its own way, which "
                "SharedBatchLoader cannot keep. Wrap a plain DataLoader."
            )
        super().__init__(loader.dataset)
        # Lightning's notes on how a loader was built start with two underscores.
        settings = {name: value for name, value in vars(loader).items() if name[:2] != "__"}
        vars(self).update(settings, loader=wrapped, _iterator=None)
        if resampling:
            self._resample(resampling)

    def _resample(self, changes: dict[str, Any]) -> None:
        kept = {name: getattr(self, name) for name in ("dataset", "batch_size", "drop_last")}
        rebuilt = vars(DataLoader(**kept | changes))
        vars(self).update({name: rebuilt[name] for name in {*_SAMPLING, *changes} & set(rebuilt)})

    def __iter__(self) -> Any:
        if isinstance(self._iterator, ReceivingIterator) and not self._iterator.intact:
            self.close()
        return iter(self._as_wrapped())

    def __len__(self) -> int:
        return len(self._as_wrapped())

    def close(self) -> None:
        """End persistent workers and free their buffers now. The next epoch starts new ones."""
        iterator, self._iterator = self._iterator, None
        if isinstance(iterator, ReceivingIterator):
            iterator.close()

    def _as_wrapped(self) -> DataLoader[Any]:
        """This object under the wrapped loader's class, whose own `__iter__` must still run."""
        kind: type = type(self.loader)
        view: DataLoader[Any] = object.__new__(_sharing(kind))
        object.__setattr__(view, "__dict__", vars(self))
        return view


@functools.cache
def _sharing(kind: type) -> type[DataLoader[Any]]:
    return type(kind.__name__, (kind,), {"_get_iterator": _get_iterator})


def _get_iterator(loader: DataLoader[Any]) -> Any:
    # MONAI's ThreadDataLoader can run its workers as threads.
    worker_type = getattr(loader.multiprocessing_context, "Process", object)
    if loader.num_workers == 0 or issubclass(worker_type, threading.Thread):
        return DataLoader._get_iterator(loader)
    mappings = Mappings()
    sharing = copy.copy(loader)
    vars(sharing)["collate_fn"] = SharingCollate(loader.collate_fn, mappings)
    return ReceivingIterator(sharing, mappings)
