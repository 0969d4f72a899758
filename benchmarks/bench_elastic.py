"""Elastic deformation.

An image and its label map, already loaded from their files, through each transform's own call, with
torch and ITK held to one thread. Ours is `RandomElasticDeformation` unless the row says otherwise.
"Plain grid_sample" builds a B-spline field with three matrix products and samples twice, with no
checks or copies. MONAI's and batchgeneratorsv2's transforms are other deformations, here for scale.
The fast calls are interleaved 7 times. The slow peers follow, interleaved 3 times on volumes under
2 million voxels, and once on larger ones.
"""

import math
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import SimpleITK as sitk
import torch
import torchio as tio
from monai.data import MetaTensor
from monai.transforms import Rand3DElasticd
from torch.nn.functional import affine_grid, grid_sample

from benchmarks.harness import Row, not_run, real_samples, side_by_side, speedup
from repro.inputs.synthetic_volumes import brain_subject, ct_pair
from repro.remedies import (
    BatchElasticDeformation,
    RandomElasticDeformation,
    RandomElasticDeformationd,
)
from repro.remedies.elastic.field import spline_field

KEYS, MODES = ("image", "label"), ("bilinear", "nearest")
TORCHIO, PLAIN, MONAI = "TorchIO", "plain grid_sample", "MONAI Rand3DElasticd"
BATCHGENERATORS = "batchgeneratorsv2"
Call = Callable[[], object]


def load(image, label) -> tio.Subject:
    subject = tio.Subject(image=tio.ScalarImage(image), label=tio.LabelMap(label))
    subject.load()
    return subject


def plain_grid_sample(subject: tio.Subject) -> Call:
    shape = subject.spatial_shape
    points = tio.RandomElasticDeformation.get_params((7, 7, 7), (7.5,) * 3, 2)
    field = spline_field(points, shape, subject.image.affine, (0, 0, 0))
    coefficients = torch.tensor(field.coefficients).float()
    coefficients = (coefficients * 2 / torch.tensor(shape).view(3, 1, 1, 1)).flip(0)
    weights = [torch.tensor(axis).float() for axis in field.weights]
    identity = affine_grid(torch.eye(3, 4)[None], [1, 1, *shape], align_corners=False)
    volumes = [subject[key].data[None].float().contiguous() for key in KEYS]

    def call():
        displacement = coefficients
        for axis in weights:
            displacement = torch.tensordot(displacement, axis, ([1], [1]))
        grid = identity + displacement.movedim(0, -1)
        return [
            grid_sample(volume, grid, mode, align_corners=False)
            for volume, mode in zip(volumes, MODES, strict=True)
        ]

    return call


def batchgenerators(subject: tio.Subject) -> Call:
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

    transform = SpatialTransform(
        subject.spatial_shape,
        patch_center_dist_from_border=0,
        random_crop=False,
        p_elastic_deform=1,
        elastic_deform_scale=(0.1, 0.2),
        elastic_deform_magnitude=(5, 7.5),
        mode_seg="nearest",
    )
    image, label = subject.image.data.float().contiguous(), subject.label.data.contiguous()
    return lambda: transform(image=image, segmentation=label)


def measure(work: str, subject: tio.Subject, headline: bool = False) -> Iterator[Row]:
    work = f"{work}, {'×'.join(map(str, subject.spatial_shape))}"
    ours, theirs = RandomElasticDeformation(), tio.RandomElasticDeformation()
    fast = {"ours": lambda: ours(subject), PLAIN: plain_grid_sample(subject)}
    slow = {TORCHIO: lambda: theirs(subject)}
    if headline:
        data = {key: MetaTensor(subject[key].data, affine=subject[key].affine) for key in KEYS}
        ours_d, ours_batch = RandomElasticDeformationd(KEYS, mode=MODES), BatchElasticDeformation()
        monai = Rand3DElasticd(KEYS, (5, 7), (50, 150), prob=1, mode=MODES)
        batch = [subject[key].data[None].contiguous() for key in KEYS]
        fast |= {"dictionary": lambda: ours_d(data), "batch": lambda: ours_batch(*batch)}
        slow[MONAI] = lambda: monai(data)
        if find_spec(BATCHGENERATORS):
            slow[BATCHGENERATORS] = batchgenerators(subject)

    side_by_side(fast, 1)
    seconds = side_by_side(fast, 7)
    seconds |= side_by_side(slow, 3 if math.prod(subject.spatial_shape) < 2e6 else 1)

    for peer, target in ((TORCHIO, 60), (PLAIN, 4)):
        yield speedup(work, seconds["ours"], peer, seconds[peer], target if headline else None)
    if not headline:
        return
    if BATCHGENERATORS in seconds:
        yield speedup(work, seconds["ours"], BATCHGENERATORS, seconds[BATCHGENERATORS])
    else:
        yield not_run(work, BATCHGENERATORS)
    yield speedup(
        "The same, `RandomElasticDeformationd`", seconds["dictionary"], MONAI, seconds[MONAI]
    )
    on_cpu = "The same, `BatchElasticDeformation` on the CPU"
    yield speedup(on_cpu, seconds["batch"], TORCHIO, seconds[TORCHIO])


def run() -> Iterator[Row]:
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    torch.manual_seed(0)
    brain = brain_subject()
    yield from measure("Synthetic brain", load(brain["t1"], brain["brain"]), headline=True)
    yield from measure("Synthetic CT", load(**ct_pair((64, 64, 64), spacing=(2, 2, 2))))
    yield from measure("Synthetic CT", load(**ct_pair((512, 512, 75))))
    if samples := real_samples():
        files = "example_ct.nii.gz", "example_seg_fast_force_split.nii.gz"
        yield from measure(
            "Real CT", load(*(samples / "volumes/totalseg" / name for name in files))
        )
    else:
        yield not_run("Real CT", TORCHIO, "REPRO_SAMPLES is not set")
