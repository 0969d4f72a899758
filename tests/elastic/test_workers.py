import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchio as tio

from repro import remedies
from repro.remedies import RandomElasticDeformation
from repro.remedies.elastic import kernels
from tests.elastic.common import assert_same_image, folding_allowed, noise, seeded


class Deformed(torch.utils.data.Dataset):
    """A deformed image, and what the process that made it has compiled and imported."""

    def __init__(self, elastic):
        self.transform = tio.Compose([elastic()])

    def __len__(self):
        return 1

    def __getitem__(self, index):
        image = self.transform(noise()).image.data
        loops = kernels.locate, kernels.read_linear, kernels.read_nearest
        compiled = sum(loop.stats.cache_misses.total() for loop in loops)
        return image, compiled, "monai" in sys.modules


def epochs(elastic, start_method):
    loader = torch.utils.data.DataLoader(
        Deformed(elastic), None, num_workers=1, multiprocessing_context=start_method, timeout=300
    )
    return seeded(lambda: [item for _ in range(2) for item in loader])


@folding_allowed
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_give_torchios_result_without_compiling(start_method):
    # Running it here first also shows that it leaves nothing behind that breaks a fork.
    _, compiled_here, _ = Deformed(RandomElasticDeformation)[0]
    ours = epochs(RandomElasticDeformation, start_method)
    theirs = epochs(tio.RandomElasticDeformation, "fork")
    for (image, compiled, has_monai), (expected, *_) in zip(ours, theirs, strict=True):
        assert_same_image(image, expected)
        assert compiled == (compiled_here if start_method == "fork" else 0)
        assert start_method == "fork" or not has_monai
    assert not torch.equal(ours[0][0], ours[1][0])


SCRIPT = """
import multiprocessing
import kernels

def compiled():
    return kernels.locate.stats.cache_misses.total()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(compiled(), pool.apply(compiled))
"""


@pytest.mark.slow
@pytest.mark.parametrize("home_is_writable", [True, False])
def test_read_only_install_compiles_once(tmp_path, home_is_writable):
    shutil.copy(Path(remedies.__file__).parent / "elastic" / "kernels.py", tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    scratch.mkdir()
    # A file in a folder's place stops even root from writing there.
    (tmp_path / "__pycache__").touch()
    (home.mkdir if home_is_writable else home.touch)()
    variables = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    variables |= {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(scratch)}
    printed = subprocess.check_output([sys.executable, tmp_path / "train.py"], env=variables)
    assert printed.split() == [b"1", b"0"]
    assert not list(scratch.iterdir())
