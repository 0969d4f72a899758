"""How `max_bytes` is divided between patches in transit, in waiting and being shuffled."""

from dataclasses import dataclass

# Two patches to choose between, and one on its way in.
MINIMUM_QUEUED = 3


@dataclass(frozen=True)
class Budget:
    max_bytes: int
    workers: int

    @property
    def message_bytes(self) -> int:
        """Small patches travel together, up to this size."""
        return min(4 * 2**20, self.max_bytes // (8 * max(self.workers, 1)))

    def minimum_bytes(self, patch_bytes: int) -> int:
        return (self.workers + MINIMUM_QUEUED) * patch_bytes

    def check(self, patch_bytes: int) -> None:
        if self.max_bytes < (minimum := self.minimum_bytes(patch_bytes)):
            raise ValueError(
                f"max_bytes={self.max_bytes} is too small: the minimum is {minimum} bytes. A patch "
                f"takes {patch_bytes} bytes, and the queue needs room for {MINIMUM_QUEUED} and one "
                f"for each of its {self.workers} workers. Raise max_bytes or lower num_workers."
            )

    def queued_bytes(self, patch_bytes: int) -> int:
        """What is left for the trainer's process."""
        # A message of several patches exists twice while it is written to its buffer.
        transit_bytes = max(self.workers, 1) * max(2 * self.message_bytes, patch_bytes)
        return self.max_bytes - transit_bytes

    def shuffled_bytes(self, patch_bytes: int) -> int:
        """The rest waits in order of arrival, and carries the trainer over a slow subject."""
        return self.queued_bytes(patch_bytes) * 3 // 4
