"""Which worker loads the next subject, when it starts, and whose patches are taken next."""

import os
import sys
from collections import deque

from .crew import Worker
from .plan import Job

_LOOK_S = 0.02


class Line:
    """The first `cutting` workers take turns to send patches, while the rest load their subjects.

    Subjects join in the order of `jobs`, so the order of the patches does not depend on how many
    are being loaded. More loads than cores would only hold more memory, so the line grows
    only when we wait and a core has nothing to do: storage is slow, or one subject is.
    """

    def __init__(self, workers: list[Worker], jobs: list[Job], cutting: int) -> None:
        self._idle = list(workers)
        self._jobs = deque(jobs)
        self._cutting = cutting
        self._cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else len(workers)
        self._depth = max(cutting, self._cores + 1)
        self._busy: deque[Worker] = deque()

    def next_to_send(self) -> Worker | None:
        """None once every subject is done."""
        while self._can_start and len(self._busy) < self._depth:
            self._start()
        while self._can_start and not self._busy[0].messages.arrives_within(_LOOK_S):
            if sum(worker.computing for worker in self._busy) < self._cores:
                self._depth += 1
                self._start()
        return self._busy[0] if self._busy else None

    def served(self, *, finished: bool) -> None:
        worker = self._busy.popleft()
        if finished:
            self._idle.append(worker)
        else:
            self._busy.insert(self._cutting - 1, worker)

    @property
    def _can_start(self) -> bool:
        return bool(self._jobs and self._idle)

    def _start(self) -> None:
        # The last to finish, whose memory has been touched already.
        self._busy.append(self._idle.pop())
        self._busy[-1].start(self._jobs.popleft())
