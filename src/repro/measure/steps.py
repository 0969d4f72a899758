"""Training steps. Any callable that takes a batch will do; `str(step)` names it in the report."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from repro.probe.loaders import arrays


def read_batch(batch: Any) -> None:
    """Read every byte, on one thread, as a copy to the GPU would. A mapped page costs only then."""
    import numpy as np

    for array in arrays(batch):
        if hasattr(array, "untyped_storage"):
            import torch

            tensor = array.as_subclass(torch.Tensor).detach()
            if not tensor.is_cpu or tensor.is_sparse:
                continue
            array = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
        if isinstance(array, np.ndarray) and array.size and array.dtype.kind in "biuf":
            array.view(f"u{array.itemsize}").max()


@dataclass
class Sleep:
    """Stands in for a GPU step that needs no CPU."""

    seconds: float = 0.0

    def __call__(self, batch: Any) -> None:
        time.sleep(self.seconds)

    def __str__(self) -> str:
        return (
            f"a {self.seconds * 1e3:.3g} ms sleep in place of the GPU" if self.seconds else "none"
        )


@dataclass
class Busy:
    """Stands in for a GPU step that keeps one core busy, launching kernels and waiting on them."""

    cpu_seconds: float

    def __call__(self, batch: Any) -> None:
        until = time.thread_time() + self.cpu_seconds
        while time.thread_time() < until:
            pass

    def __str__(self) -> str:
        return f"{self.cpu_seconds * 1e3:.3g} ms of CPU on one thread in place of the GPU"


@dataclass
class UNet:
    """A real step of a small MONAI UNet, on the GPU if there is one.

    It takes the batch's first image tensor, cut to at most `side` voxels a side, and learns to mark
    the voxels above the mean, so that it needs no labels.
    """

    side: int = 64

    @cached_property
    def _device(self) -> str:
        import torch

        return "cuda" if torch.cuda.is_available() else "cpu"

    def __call__(self, batch: Any) -> float:
        import torch
        from monai.networks.nets import UNet

        image = torch.as_tensor(next(array for array in arrays(batch) if array.ndim in (4, 5)))
        image = image.as_subclass(torch.Tensor).to(self._device, non_blocking=True)
        # Two halvings need sides that divide by four.
        window = (slice(min(self.side, n // 4 * 4)) for n in image.shape[2:])
        image = image[:, :1, *window].float()
        image = (image - image.mean()) / (image.std() + 1e-6)
        if not hasattr(self, "model"):
            self.model = UNet(image.ndim - 2, 1, 1, (8, 16, 32), (2, 2)).to(self._device)
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        target = (image > 0).float()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(self.model(image), target)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()  # Also waits for the GPU, so that its time counts as the step's.

    def __str__(self) -> str:
        return f"a small UNet on the {'GPU' if self._device == 'cuda' else 'CPU'}"
