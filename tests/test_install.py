"""The built wheel, used from outside the clone."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.notebooks import repro

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_the_wheel_runs_its_notebooks_from_an_empty_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    (tmp_path / "empty").mkdir()
    outside = {"cwd": tmp_path / "empty", "env": os.environ | {"PYTHONPATH": f"{tmp_path}/site"}}
    where = "from repro.runner.cases import *; print(*notebook_paths().values(), sep='\\n')"
    found = subprocess.check_output([sys.executable, "-c", where], text=True, **outside)
    shipped = tmp_path / "site" / "repro" / "notebooks"
    assert found.splitlines() == [
        str(shipped / p.name) for p in sorted(ROOT.glob("notebooks/*.ipynb"))
    ]
    assert repro("new", "mine", "--from", "elastic_starvation", **outside)[0] == 0
    code, output = repro("run", "mine.ipynb", "--size", "smoke", **outside)
    assert code == 0, output
