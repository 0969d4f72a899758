"""A DataLoader's own batches, through shared buffers that are reused."""

from .loader import SharedBatchLoader

__all__ = ["SharedBatchLoader"]
