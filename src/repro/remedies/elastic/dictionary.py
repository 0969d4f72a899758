"""The same deformation as a MONAI dictionary transform."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torchio as tio
from monai.config import KeysCollection
from monai.data import MetaTensor, get_track_meta
from monai.transforms import MapTransform, RandomizableTransform
from monai.utils import convert_to_tensor, ensure_tuple_rep

from repro.remedies.elastic.batch import resample_in_torch
from repro.remedies.elastic.field import spline_field
from repro.remedies.elastic.resample import resample

MODES = {"linear": "linear", "bilinear": "linear", "trilinear": "linear", "nearest": "nearest"}


class RandomElasticDeformationd(RandomizableTransform, MapTransform):
    """TorchIO's elastic deformation of channel-first 2-D or 3-D images, the same for every key.

    Args:
        keys: The images to deform. They must share a spatial shape. The first one's affine turns
            millimetres into voxels for all; without one, a millimetre is one voxel.
        mode: "bilinear" or "nearest", for all keys or for each. It has no default, since
            interpolating a label map would silently invent classes.
        prob: The probability of deforming. Deformed or not, the results are float32.

    The other arguments are TorchIO's. Randomness is MONAI's: see `set_random_state`.
    """

    def __init__(
        self,
        keys: KeysCollection,
        num_control_points: int | tuple[int, int, int] = 7,
        max_displacement: float | tuple[float, float, float] = 7.5,
        locked_borders: int = 2,
        *,
        mode: str | Sequence[str],
        prob: float = 1.0,
        allow_missing_keys: bool = False,
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        RandomizableTransform.__init__(self, prob)
        self.settings = tio.RandomElasticDeformation(
            num_control_points, max_displacement, locked_borders, p=prob
        )
        modes = ensure_tuple_rep(mode, len(self.keys))
        if any(each not in MODES for each in modes):
            raise ValueError(f'mode must be "bilinear" or "nearest" for each key, not {mode!r}')
        self.mode = tuple(MODES[each] for each in modes)

    def randomize(self, data: Any = None) -> None:
        """Draw `control_points`, distributed as TorchIO's are, from this transform's own stream."""
        super().randomize(None)
        points = self.R.uniform(-1, 1, (*self.settings.num_control_points, 3))
        for layer in range(self.settings.num_locked_borders):
            # TorchIO locks only the first two axes of the grid.
            points[[layer, -1 - layer]] = points[:, [layer, -1 - layer]] = 0
        self.control_points = points * self.settings.max_displacement

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        modes = dict(self.key_iterator(result, self.mode))
        images = {key: convert_to_tensor(result[key], track_meta=get_track_meta()) for key in modes}
        self.randomize()
        if images and self._do_transform:
            images = self._deformed(images, list(modes.values()))
        return result | {key: image.float() for key, image in images.items()}

    def _deformed(self, images: dict[Any, Any], modes: list[str]) -> dict[Any, Any]:
        first = next(iter(images.values()))
        shapes = {key: tuple(image.shape) for key, image in images.items()}
        if first.ndim not in (3, 4) or len({shape[1:] for shape in shapes.values()}) > 1:
            raise ValueError(
                "The images must be (C, W, H, D) or (C, W, H), and differ only in C, but their "
                f"shapes are {shapes}. EnsureChannelFirstd adds a missing channel axis."
            )
        affine = first.affine.cpu() if isinstance(first, MetaTensor) else np.eye(4)
        field = spline_field(
            self.control_points, first.shape[1:], affine, self.settings.max_displacement
        )
        volumes = [
            (image.as_subclass(torch.Tensor).reshape(-1, *field.shape), mode)
            for image, mode in zip(images.values(), modes, strict=True)
        ]
        results = (resample if first.is_cpu else resample_in_torch)(field, volumes)
        return {
            key: _with_metadata_of(image, voxels.reshape(image.shape))
            for (key, image), voxels in zip(images.items(), results, strict=True)
        }


def _with_metadata_of(image: torch.Tensor, voxels: torch.Tensor) -> Any:
    return MetaTensor(voxels).copy_meta_from(image) if isinstance(image, MetaTensor) else voxels
