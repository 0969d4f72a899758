"""TorchIO's patch queue, cut in the workers, refilled in the background and bounded in bytes."""

from .dataset import PatchQueue

__all__ = ["PatchQueue"]
