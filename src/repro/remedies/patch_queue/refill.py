"""The trainer's side: a thread that takes patches from the workers while the budget has room."""

import itertools
import os
import sys
import threading
import traceback
from collections import deque

from .crew import Crew, Worker
from .line import Line
from .plan import Job
from .storage import Stored


class Refill:
    """One epoch's patches, in an order that never depends on which worker was quicker."""

    def __init__(self, crew: Crew, jobs: list[Job], *, interleave: bool) -> None:
        self._crew: Crew | None = crew
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._waiting: deque[Stored] = deque()
        self._held_bytes = 0
        self._largest_bytes = 0
        self._starved = False
        self._closed = False
        self._errors: list[BaseException] = []
        cutting = max(2, len(crew.workers) // 3) if interleave else 1
        self._thread = threading.Thread(
            target=self._run, args=(crew, jobs, cutting), name="repro refill", daemon=True
        )
        self._thread.start()

    def take(self) -> Stored:
        """The next patch. It counts against the budget until it is released."""
        with self._changed:
            while not self._waiting:
                if self._errors:
                    raise self._errors.pop()  # Kept here, it would tie the queue into a cycle.
                self._starved = True
                self._changed.notify()
                self._changed.wait()
            return self._waiting.popleft()

    def release(self, patch: Stored) -> None:
        with self._changed:
            self._held_bytes -= patch.size_bytes
            self._changed.notify()

    def finish(self) -> Crew | None:
        """After the last patch is taken, hand back the memory, and the workers if they persist."""
        self._thread.join()
        crew, self._crew = self._crew, None
        if crew:
            crew.store.rest()
        return crew

    def close(self) -> None:
        """Abandon the epoch, unless it has finished."""
        # In a forked child, and in an interpreter that is exiting, there is no thread to stop.
        if self._pid != os.getpid() or sys.is_finalizing():
            return
        with self._changed:
            self._closed = True
            self._changed.notify()
        if crew := self._crew:
            crew.interrupt()
            # The garbage collector can call this in the thread, which then ends the crew itself.
            if self._thread is not threading.current_thread():
                self._thread.join()
                crew.end()
        self._waiting.clear()
        self._errors.clear()

    def _run(self, crew: Crew, jobs: list[Job], cutting: int) -> None:
        try:
            line = Line(crew.workers, jobs, cutting)
            while worker := line.next_to_send():
                line.served(finished=self._receive(crew, worker))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold shared buffers.
            with self._changed:
                self._errors.append(error)
                self._changed.notify()
            crew.end()
        if self._closed:
            crew.end()
        elif not crew.persistent:
            crew.end_workers()

    def _receive(self, crew: Crew, worker: Worker) -> bool:
        """Queue one message's patches, and return whether they end a subject."""
        message = next(worker.messages)
        parts = iter(worker.messages.mappings.open(message.ticket))
        for cut in message.cuts:
            crew.budget.check(cut.voxel_bytes)
            self._store(crew, Stored(cut.skeleton, list(itertools.islice(parts, cut.parts))))
        del parts
        if not message.ends_subject:
            next(worker.messages)  # The buffer is free again, so let the worker go on.
        return bool(message.ends_subject)

    def _store(self, crew: Crew, lent: Stored) -> None:
        size_bytes = lent.size_bytes
        self._largest_bytes = max(self._largest_bytes, size_bytes)
        room_bytes = crew.budget.queued_bytes(self._largest_bytes) - size_bytes
        with self._changed:
            self._changed.wait_for(
                lambda: self._held_bytes <= room_bytes or self._starved or self._closed
            )
            if self._closed:
                raise InterruptedError
            self._held_bytes += size_bytes
        patch = crew.store.copy(lent, spare_bytes=room_bytes + size_bytes - self._held_bytes)
        with self._changed:
            self._waiting.append(patch)
            self._starved = False
            self._changed.notify()
