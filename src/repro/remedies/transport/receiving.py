"""DataLoader's own iterator, with a thread that receives the workers' results as they come.

The thread sits where PyTorch puts its pinning thread, between the workers' queue and the iterator.
So the sampler still runs in the caller's thread, no further ahead than it would have.
"""

import errno
import os
import queue
import threading
import traceback
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from .buffers import Mappings, no_shared_memory


class _Inbox:
    """What the iterator reads in place of the workers' queue."""

    def __init__(self, task_queues: object) -> None:
        # Held from the thread. Collected in one cycle with the iterator, they would close before
        # it could tell the workers to end, and it would wait five seconds for each.
        self._task_queues = task_queues
        self.items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._first: list[Any] = []

    def peek(self, timeout: float) -> None:
        if not self._first:
            self._first.append(self.items.get(timeout=timeout))

    def get(self, timeout: float) -> Any:
        self.peek(timeout)
        item = self._first.pop()
        if isinstance(item, Exception):
            raise item
        return item

    def clear(self) -> None:
        self.items, self._first = queue.SimpleQueue(), []

    def fill(self, results: Any) -> None:
        while True:
            try:
                self.items.put(results.get())
            except Exception as error:
                # Without its frames, which would keep buffers alive until the next collection.
                traceback.clear_frames(error.__traceback__)
                if isinstance(error, EOFError | OSError):
                    self.items.put(_lost_contact(error))
                    return
                self.items.put(error)


def _lost_contact(cause: Exception) -> RuntimeError:
    return RuntimeError(
        f"Lost contact with a DataLoader worker ({cause!r}). It may have been killed for want of "
        "memory: try fewer workers."
    )


class ReceivingIterator(_MultiProcessingDataLoaderIter):
    """One set of workers, and the `mappings` of their buffers, which end together."""

    _thread: threading.Thread | None = None
    # For `__del__`, should the constructor fail before there is anything to shut down.
    _shutdown = True

    def __init__(self, loader: DataLoader[Any], mappings: Mappings) -> None:
        self.mappings = mappings
        self._pid = os.getpid()
        try:
            super().__init__(loader)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self._shutdown = True
            for worker in getattr(self, "_workers", ()):
                worker.kill()
                worker.join()
            raise no_shared_memory("the workers' queues", error) from error
        if self._pin_memory:
            return  # The pinning thread does the receiving.
        results: Any = self._worker_result_queue
        # With the workers as its only writers, the pipe closes when they end. That stops the
        # thread, even halfway through a killed worker's message.
        results._writer.close()
        self._inbox = self._data_queue = _Inbox(self._index_queues)  # type: ignore[assignment]
        self._thread = threading.Thread(
            target=self._inbox.fill, args=(results,), name="repro receiver", daemon=True
        )
        self._thread.start()

    def __next__(self) -> Any:
        try:
            return super().__next__()
        except Exception as error:
            # A worker's death is raised from a signal handler, whose frames can outlive the error.
            if not self._shutdown and any(worker.exitcode for worker in self._workers):
                self.close()
            # The traceback must not keep the workers alive once the loop is left.
            traceback.clear_frames(error.__traceback__)
            del self
            raise

    @property
    def intact(self) -> bool:
        """Whether these workers can serve another epoch."""
        receiving = self._thread is None or self._thread.is_alive()
        return receiving and all(worker.is_alive() for worker in self._workers)

    def arrives_within(self, seconds: float) -> bool:
        """Wait for the next result, or error, and leave it to be read."""
        try:
            self._inbox.peek(seconds)
        except queue.Empty:
            return False
        return True

    def interrupt(self) -> None:
        """Make another thread that waits for a result raise."""
        self._inbox.items.put(InterruptedError())

    def dismiss(self) -> None:
        """Tell the workers to end, without waiting until they have."""
        if not self._shutdown and self._pid == os.getpid():
            self._workers_done_event.set()
            for tasks in self._index_queues:
                tasks.put(None)

    def close(self) -> None:
        self._shutdown_workers()

    def _shutdown_workers(self) -> None:
        if self._shutdown or self._pid != os.getpid():
            return
        try:
            super()._shutdown_workers()
        finally:
            # The flag stays down when the interpreter is exiting, and the workers with it.
            if self._shutdown:
                self._release()

    def _release(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout=5)
            self._inbox.clear()
        self._task_info = {}
        self.mappings.clear()
