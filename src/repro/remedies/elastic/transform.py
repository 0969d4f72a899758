"""The drop-in replacement for `torchio.RandomElasticDeformation`."""

import copy
from collections import defaultdict
from typing import Any

import torch
import torchio as tio

from repro.remedies.elastic.field import spline_field
from repro.remedies.elastic.resample import resample

# Beyond this, labels of pure noise can differ from TorchIO's in more than 1 voxel in 10,000. It
# takes an oblique image that is thin or tiny for its distance from the origin.
MAX_DOUBT_VOXELS = 1e-3


class RandomElasticDeformation(tio.RandomElasticDeformation):
    """`torchio.RandomElasticDeformation`, with its arguments, random draws, results and history.

    Linear and nearest interpolation take the fast path, on one thread. An image with any other
    interpolation is left to TorchIO, at TorchIO's speed.
    """

    _must_copy = False

    def __call__(self, data: Any) -> Any:
        # TorchIO would first copy every voxel, though the deformed images get new ones anyway.
        # A twin leaves the copying to `apply_transform`, and `self` safe to share among threads.
        twin = copy.copy(self)
        twin.copy, twin._must_copy = False, self.copy
        return super(RandomElasticDeformation, twin).__call__(data)

    def apply_transform(self, subject: tio.Subject) -> tio.Subject:
        if self._must_copy:
            subject = self._copy_but_for_replaced_voxels(subject)
        subject.check_consistent_spatial_shape()
        drawn = tio.ElasticDeformation(
            self.get_params(
                self.num_control_points, self.max_displacement, self.num_locked_borders
            ),
            self.max_displacement,
            self.image_interpolation,
            self.label_interpolation,
            copy=self._must_copy,
            include=self.include,
            exclude=self.exclude,
        )
        torch.rand(1)  # TorchIO draws this when it calls `drawn`; later transforms stay in step.
        if any(self.max_displacement):
            _deform(drawn, subject)
        if self.parse_input:
            subject.add_transform(drawn, drawn._get_reproducing_arguments())
        return subject

    def _copy_but_for_replaced_voxels(self, subject: tio.Subject) -> tio.Subject:
        replaced = self.get_images(subject) if any(self.max_displacement) else []
        copies = {}
        for image in replaced:
            voxels = image.get(tio.DATA)  # Unlike `image.data`, this does not load the original.
            copies[id(image)] = copy.deepcopy(image, {id(voxels): voxels})
        return copy.deepcopy(subject, copies)


def _deform(drawn: tio.ElasticDeformation, subject: tio.Subject) -> None:
    by_affine = defaultdict(list)
    for image in drawn.get_images(subject):
        image.load()  # Until then, the affine may come from another reader.
        by_affine[image.affine.tobytes()].append(image)
    for images in by_affine.values():
        shape, affine = images[0].spatial_shape, images[0].affine
        field = spline_field(drawn.control_points, shape, affine, drawn.max_displacement)
        fast = []
        for image in images:
            is_scalar = isinstance(image, tio.ScalarImage)
            mode = drawn.image_interpolation if is_scalar else drawn.label_interpolation
            if mode in ("linear", "nearest") and field.doubt <= MAX_DOUBT_VOXELS:
                fast.append((image, mode))
            else:
                image.set_data(drawn.apply_bspline_transform(image.data, affine, mode))
        results = resample(field, [(image.data, mode) for image, mode in fast])
        for (image, _), result in zip(fast, results, strict=True):
            image.set_data(result)
