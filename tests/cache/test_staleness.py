"""Whatever would change a sample changes what is served, and nothing else costs a rebuild."""

import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from types import ModuleType

import monai
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from monai import transforms as mt

from repro.remedies import MappedCacheDataset
from repro.remedies.cache.fingerprint import Fingerprinter, FingerprintError

from .helpers import files, load, write_pair

pytestmark = pytest.mark.filterwarnings("error:.*(be cached|Caching stops|Nothing is cached)")


def overwrite_last_voxel(path):
    """In place, with the size and the modification time as they were."""
    before = Path(path).stat()
    with Path(path).open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(np.int16(4321).tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_rewritten_source_is_read_again(items, cache_dir, loads):
    dataset = MappedCacheDataset(items, load("image"), cache_dir)
    list(dataset)
    overwrite_last_voxel(items[0]["image"])
    assert [sample["image"].max() == 4321 for sample in dataset] == [True, False]
    assert len(loads) == 3
    assert len(files(cache_dir)) == 2


def test_a_deleted_source_is_an_error(items, cache_dir):
    dataset = MappedCacheDataset(items, load(), cache_dir).build(progress=False)
    Path(items[0]["label"]).unlink()
    with pytest.raises(RuntimeError, match="LoadImaged"):
        dataset[0]


def test_a_dicom_folder_is_watched_slice_by_slice(samples, tmp_path, cache_dir):
    folder = shutil.copytree(
        samples / "volumes" / "torchio_dicom", tmp_path / "series", copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    dataset = MappedCacheDataset([{"image": folder}], load("image"), cache_dir)
    assert dataset[0]["image"].shape[-1] == 17
    edited = pydicom.dcmread(folder / "IMG0005.dcm")
    edited.PixelData = np.full_like(edited.pixel_array, 4321).tobytes()
    edited.save_as(folder / "IMG0005.dcm")
    assert dataset[0]["image"].max() == 4321
    (folder / "IMG0017.dcm").unlink()
    assert dataset[0]["image"].shape[-1] == 16


def read_with_itk(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


@pytest.mark.parametrize(("header", "voxels"), [("mhd", "raw"), ("nhdr", "raw"), ("hdr", "img")])
def test_voxels_kept_beside_a_header_are_watched(header, voxels, tmp_path, cache_dir):
    path = tmp_path / f"scan.{header}"
    sitk.WriteImage(sitk.GetImageFromArray(np.zeros((8, 8, 8), np.int16)), path)
    dataset = MappedCacheDataset([str(path)], mt.Lambda(read_with_itk), cache_dir)
    assert dataset[0].max() == 0
    overwrite_last_voxel(tmp_path / f"scan.{voxels}")
    assert dataset[0].max() == 4321


@pytest.mark.parametrize("read", [lambda path: nib.load(path).get_fdata(), read_with_itk])
def test_a_file_that_the_transform_finds_itself_is_watched(read, items, tmp_path, cache_dir):
    step = mt.Lambda(lambda number: read(f"{tmp_path}/image{number}.nii"))
    dataset = MappedCacheDataset([0], step, cache_dir)
    assert dataset[0].max() < 4321
    overwrite_last_voxel(items[0]["image"])
    assert dataset[0].max() == 4321


def test_a_folder_that_the_transform_lists_is_watched(items, tmp_path, cache_dir):
    step = mt.Lambdad("count", lambda pattern: len(list(tmp_path.glob(pattern))))
    dataset = MappedCacheDataset([{**items[0], "count": "*.nii"}], [load(), step], cache_dir)
    assert dataset[0]["count"] == 4
    write_pair(tmp_path, 5)
    assert dataset[0]["count"] == 6


def test_a_source_that_changes_while_read_is_not_stored(items, cache_dir):
    path = items[0]["image"]

    def interrupted(image):
        overwrite_last_voxel(path)
        return image

    dataset = MappedCacheDataset(items, [load(), mt.Lambdad("image", interrupted)], cache_dir)
    with pytest.warns(UserWarning, match="changed while"):
        dataset[0]
    assert not files(cache_dir)


def test_an_edited_parameter_or_version_is_a_new_entry(items, cache_dir, monkeypatch):
    def first_voxel(offset):
        steps = [load(), mt.ShiftIntensityd("image", offset)]
        return MappedCacheDataset(items, steps, cache_dir)[0]["image"][0, 0, 0, 0]

    assert first_voxel(5) - first_voxel(2) == 3
    monkeypatch.setattr(monai, "__version__", "99.0")
    first_voxel(2)
    assert len(files(cache_dir)) == 3


def test_a_replaced_transform_is_noticed(items, cache_dir):
    dataset = MappedCacheDataset(items, load(), cache_dir)
    before = dataset[0]["image"]
    dataset.transform = mt.Compose([load(), mt.ShiftIntensityd("image", 1)])
    assert torch.equal(dataset[0]["image"], before + 1)


def test_use_and_random_steps_leave_the_key_alone(items, cache_dir, loads):
    steps = [load(), mt.Spacingd("image", 2), mt.CropForegroundd("image", "image")]
    MappedCacheDataset(items, steps, cache_dir)[0]
    mt.Compose(steps)(items[1])
    loads.clear()
    MappedCacheDataset(items, [*steps, mt.RandFlipd("image")], cache_dir)[0]
    assert not loads


def test_a_closure_edited_later_cannot_poison_the_cache(cache_dir):
    settings = {"gain": 2}
    step = mt.Lambda(lambda x: x * settings["gain"])
    dataset = MappedCacheDataset([1], step, cache_dir)
    settings["gain"] = 3
    with pytest.warns(UserWarning, match="Make a new data set"):
        assert dataset[0] == 3
    settings["gain"] = 2
    assert MappedCacheDataset([1], step, cache_dir)[0] == 2


def test_a_function_with_a_memo_is_still_cached(cache_dir):
    memo = {}
    dataset = MappedCacheDataset([1, 2], mt.Lambda(lambda x: memo.setdefault(x, -x)), cache_dir)
    assert list(dataset) == [-1, -2]
    assert len(files(cache_dir)) == 2


# Each defines `f`, which depends on the number in braces.
DEFINITIONS = [
    "f = lambda x: x + {}",
    "def f(x, k={}): return x + k",
    "def f(x, *, k={}): return x + k",
    "f = (lambda k: lambda x: x + k)({})",
    "K = {}\ndef f(x): return [x + K for _ in 'a']",
    "def g(x): return g(x - 1) if x else {}\ndef f(x): return g(x)",
    "f = partial(max, {})",
    "a = np.zeros(5000); a[2500] = {}\ndef f(x): return a",
    "t = torch.tensor({}, dtype=torch.bfloat16)\ndef f(x): return t",
    "class A:\n k = {}\nclass B(A):\n def __call__(s, x): return super().k\nf = B()",
    "class A:\n @property\n def k(s): return {}\n def m(s, x): return s.k\nf = A().m",
    "class A:\n @staticmethod\n def m(x): return {}\nf = A.m",
    "class A:\n __slots__ = ('k',)\nf = A(); f.k = {}",
    "from dataclasses import dataclass\n@dataclass\nclass A:\n k: int\nf = A({})",
    "from enum import Enum\nclass A(Enum):\n k = {}\nf = lambda x: A.k.value",
    "from functools import cache\n@cache\ndef g(): return {}\nf = lambda x: g()",
    "@torch.no_grad()\ndef f(x): return {}",
    "m = ModuleType('mine'); m.k = {}\nf = lambda x: vars(m)",
    "f = torch.nn.Linear(1, 1, bias=False); f.weight.data.fill_({})",
    "import re\nf = re.compile('{}').match",
    "from scipy import ndimage\nf = lambda x: ndimage.gaussian_filter(x, {})",
    "f = [np.sin, np.cos, np.tan][{}]",
    "f = [torch.sin, torch.cos, torch.tan][{}]",
]


def digest(source):
    scope = {"__name__": "__main__", "np": np, "torch": torch}
    scope.update(partial=partial, ModuleType=ModuleType)
    exec(source, scope)
    return Fingerprinter()(scope["f"])


@pytest.mark.parametrize("definition", DEFINITIONS)
def test_the_fingerprint_follows_the_users_code(definition):
    first = digest(definition.format(1))
    assert digest("\n\nunrelated = 0\n" + definition.format(1)) == first
    assert digest(definition.format(2)) != first


def test_the_fingerprint_follows_an_import_inside_a_function(monkeypatch):
    module = ModuleType("my_settings")
    monkeypatch.setitem(sys.modules, "my_settings", module)
    digests = set()
    for module.gain in (1, 2):
        digests.add(digest("def f(x):\n from my_settings import gain\n return gain"))
    assert len(digests) == 2


@pytest.mark.parametrize(
    "source",
    [
        "import os\nf = lambda x: os.environ['GAIN']",
        "from os import environ\nf = lambda x: environ['GAIN']",
        "f = lambda x: eval('K')",
        "g = (x for x in 'a')\nf = lambda x: next(g)",
    ],
)
def test_what_cannot_be_traced_is_refused(source):
    with pytest.raises(FingerprintError):
        digest(source)


def test_caching_stops_before_what_cannot_be_fingerprinted(items, cache_dir, loads):
    state = {"lock": threading.Lock(), "gain": 1}
    steps = [load("image"), mt.Lambdad("image", lambda x: x * state["gain"])]
    with pytest.warns(UserWarning, match="stops before Lambdad.*lock"):
        dataset = MappedCacheDataset(items, steps, cache_dir)
    before = dataset[0]["image"]
    state["gain"] = 2
    assert torch.equal(dataset[0]["image"], 2 * before)
    assert len(loads) == 1


@pytest.mark.slow
def test_another_job_finds_the_entries(items, cache_dir):
    script = f"""
from monai import transforms as mt
from repro.remedies import MappedCacheDataset
class Mine(mt.Transform):
    def __call__(self, item):
        print("computed")
        return {{key: value for key, value in item.items() if key in {{"image", "label", "x"}}}}
list(MappedCacheDataset({items}, [mt.LoadImaged("image"), Mine()], {str(cache_dir)!r}))
"""
    printed = [
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}, text=True
        ).count("computed")
        for seed in "12"
    ]
    assert printed == [2, 0]
