"""The built wheel, used from outside the clone."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from repro.remedies.extras import missing
from tests.notebooks import repro

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("absent", "code", "extra"),
    [
        ("papermill", "main(['run', 'forked_subjects'])", "notebooks"),
        (
            "submitit",
            "main('sweep forked_subjects --grid workers=1,2 --executor slurm'.split())",
            "slurm",
        ),
        ("torch", "from repro.remedies import SharedBatchLoader", "remedies"),
    ],
)
def test_a_missing_extra_names_the_command_that_installs_it(tmp_path, absent, code, extra):
    script = f"import sys; sys.modules['{absent}'] = None; from repro.cli import main; {code}"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    said = done.stderr.decode().splitlines()[-1]
    assert re.search(rf"{absent}\S* is missing.*pip install .*\[{extra}\]", said)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("origin", "words"),
    [
        ({"url": "file:///a%20b", "dir_info": {"editable": True}}, "-e '/a b[slurm]'"),
        ({"url": "file:///a.whl", "archive_info": {}}, "'loader-repro[slurm] @ file:///a.whl'"),
        (
            {"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "1f"}},
            "'loader-repro[slurm] @ git+file://localhost/a@1f'",
        ),
    ],
)
def test_that_command_installs_from_the_same_place(tmp_path, monkeypatch, origin, words):
    (record := tmp_path / "loader_repro-1.dist-info").mkdir()
    (record / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert missing("x", "slurm") == f"x is missing. Run: pip install {words}"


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
