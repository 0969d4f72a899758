"""The same deformation in torch operations, for batches that are already on a GPU."""

from typing import Any, overload

import numpy as np
import torch
import torchio as tio
from numpy.typing import ArrayLike
from torch.nn.functional import grid_sample

from repro.remedies.elastic.field import Field, spline_field


class BatchElasticDeformation(torch.nn.Module):
    """Deform each sample of a batch differently, on the device that holds it.

    The arguments are TorchIO's, and `p` applies to each sample. After the same
    `torch.manual_seed`, the result is that of TorchIO's transform on each sample in turn. Like
    dropout, it does nothing once `eval()` has been called on it or on a model that holds it.
    """

    def __init__(
        self,
        num_control_points: int | tuple[int, int, int] = 7,
        max_displacement: float | tuple[float, float, float] = 7.5,
        locked_borders: int = 2,
        *,
        p: float = 1,
    ) -> None:
        super().__init__()
        self.settings = tio.RandomElasticDeformation(
            num_control_points, max_displacement, locked_borders, p=p
        )

    @overload
    def forward(self, images: torch.Tensor, *, affine: Any = None) -> torch.Tensor: ...

    @overload
    def forward(
        self, images: torch.Tensor, labels: torch.Tensor, *, affine: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    def forward(
        self, images: torch.Tensor, labels: torch.Tensor | None = None, *, affine: Any = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """Return the deformed `images` (linear), and `labels` (nearest) too if given.

        Both are `(B, C, W, H, D)`, or `(B, C, W, H)` in 2-D, and keep their type, except that
        integer images become float32. `affine` is `(4, 4)` or `(B, 4, 4)`. It defaults to a MONAI
        MetaTensor's own, and otherwise to the identity, which makes a millimetre one voxel.
        """
        _check_shapes(images, labels)
        affines = _affines(getattr(images, "affine", None) if affine is None else affine, images)
        batches = [(images if images.is_floating_point() else images.float(), "linear")]
        if labels is not None:
            batches.append((labels, "nearest"))
        results = [batch.clone() for batch, _ in batches]
        for index in range(len(images) if self.training else 0):
            if field := self._draw(images.shape[2:], affines[index]):
                volumes = [(_plain(batch)[index], mode) for batch, mode in batches]
                for result, volume in zip(results, resample_in_torch(field, volumes), strict=True):
                    _plain(result)[index] = volume
        return results[0] if labels is None else (results[0], results[1])

    def _draw(self, shape: tuple[int, ...], affine: ArrayLike) -> Field | None:
        """Take what TorchIO takes from the random stream for one subject."""
        settings = self.settings
        if torch.rand(1).item() > settings.probability:
            return None
        points = settings.get_params(
            settings.num_control_points, settings.max_displacement, settings.num_locked_borders
        )
        torch.rand(1)
        if not any(settings.max_displacement):
            return None
        return spline_field(points, shape, affine, settings.max_displacement)


def resample_in_torch(field: Field, volumes: list[tuple[torch.Tensor, str]]) -> list[torch.Tensor]:
    """As `resample.resample`, on the volumes' device. "nearest" keeps a volume's type."""
    positions, outside = _positions(field, volumes[0][0].device)
    results = []
    for volume, mode in volumes:
        voxels = volume.reshape(-1, *field.shape)
        if mode == "nearest":
            i, j, k = (
                (along + 0.5).clamp_(0, size - 1).long()
                for along, size in zip(positions, field.shape, strict=True)
            )
            read = voxels[:, i, j, k]
        else:
            scaled = [
                (along.float() + 0.5) * (2 / size) - 1
                for along, size in zip(positions, field.shape, strict=True)
            ]
            grid = torch.stack(scaled[::-1], dim=-1)[None]
            read = grid_sample(voxels[None].float(), grid, "bilinear", "border", False)[0]
        fill = voxels.amin((1, 2, 3), keepdim=True)
        results.append(torch.where(outside, fill, read).reshape(volume.shape))
    return results


def _positions(field: Field, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Where each voxel reads from, and whether that is outside: float64 keeps the edge exact."""
    positions = torch.as_tensor(field.coefficients, device=device)
    for weights in field.weights:
        positions = torch.tensordot(positions, torch.as_tensor(weights, device=device), ([1], [1]))
    margin = torch.full_like(positions[0], torch.inf)
    for axis, size in enumerate(field.shape):
        positions[axis].movedim(axis, -1).add_(torch.arange(size, device=device))
        margin.clamp_(max=(positions[axis] - (size - 1) / 2).abs_().neg_().add_(size / 2))
    outside = margin < 0
    if field.doubt:  # Only oblique images pay for this wait for the device.
        unsure = (margin.abs_() <= field.doubt).nonzero()
        settled = field.reads_outside(unsure.cpu().numpy())
        outside[unsure.unbind(1)] = torch.as_tensor(settled, device=device)
    return positions, outside


def _plain(batch: torch.Tensor) -> torch.Tensor:
    """The same memory without a MetaTensor's metadata, which every operation would copy."""
    return batch.as_subclass(torch.Tensor)


def _check_shapes(images: torch.Tensor, labels: torch.Tensor | None) -> None:
    if images.ndim not in (4, 5):
        raise ValueError(
            f"images must be (B, C, W, H, D) or (B, C, W, H), not of shape {tuple(images.shape)}"
        )
    if labels is not None and (len(labels), labels.shape[2:]) != (len(images), images.shape[2:]):
        raise ValueError(
            f"labels of shape {tuple(labels.shape)} do not match images of shape "
            f"{tuple(images.shape)}. They need a channel axis too, and only its size may differ."
        )


def _affines(affine: Any, images: torch.Tensor) -> Any:
    """One affine for each sample."""
    matrices = np.eye(4) if affine is None else torch.as_tensor(affine).cpu().numpy()
    if matrices.ndim == 2:
        return [matrices] * len(images)
    if matrices.ndim != 3 or len(matrices) != len(images):
        raise ValueError(
            f"affine must be (4, 4) or ({len(images)}, 4, 4), not of shape {matrices.shape}"
        )
    return matrices
