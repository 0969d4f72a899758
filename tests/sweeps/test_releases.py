import io
import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from repro.cli import main
from repro.errors import InputError
from repro.records import load_result
from repro.runner.releases import Release, parse_releases, release_environment, side_install
from tests.sweeps.support import start, wait_until, write_wheel

BACKEND = """\
import os, pathlib, time
def build_wheel(*args, **kwargs):
    pathlib.Path(os.environ["MARK"]).write_text(str(os.getpid()))
    while os.path.exists(os.environ["MARK"]):
        time.sleep(0.05)
    raise SystemExit(1)
"""


def write_source_release(folder, requires):
    """Release 4.0, whose build waits for as long as the file `$MARK` exists."""
    system = f'[build-system]\nrequires = {requires}\nbuild-backend = "b"\nbackend-path = ["."]\n'
    with tarfile.open(folder / "tiny_library-4.0.tar.gz", "w:gz") as archive:
        for name, text in {"pyproject.toml": system, "b.py": BACKEND}.items():
            member = tarfile.TarInfo(f"tiny_library-4.0/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["monai"], "write PKG==VERSION"),
        (["monai>=1"], "write PKG==VERSION"),
        (["monai[all]==1.1.0"], "write PKG==VERSION"),
        (["--pre==1"], "write PKG==VERSION"),
        (["monai==1.*"], "write PKG==VERSION"),
        (["monai==1.1.0", "MONAI==0.6.0"], "--versions monai=V1,V2"),
        (["torch==1.9.1"], "gigabytes"),
    ],
)
def test_what_is_not_one_release_is_refused(texts, message):
    with pytest.raises(InputError, match=message):
        parse_releases(texts)


def test_the_installed_release_needs_no_install(wheels, here):
    release = Release("psutil", metadata.version("psutil"))
    assert release_environment([release], pytest.fail)["REPRO_WITH"] == str(release)
    assert not (here / "data").exists()


def test_a_release_is_installed_once_alone_and_aside(wheels):
    told, release = [], Release("tiny-library", "2.0")
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(side_install, [release] * 3, [told.append] * 3))
    assert len(told) == 1
    assert [each.name for each in metadata.distributions(path=[str(folder)])] == ["tiny-library"]
    env = release_environment([release], told.append)
    # Only what the environment lacks is added, and what can't be had stops nothing.
    assert [line.split(" in ")[0] for line in told[1::2]] == [
        "Installing absent-library",
        "Installing old-library<2",
    ]
    assert "asks for absent-library, which" in told[2]
    importing = [sys.executable, "-c", "import tiny_module"]
    assert subprocess.run(importing, env=os.environ | env).returncode == 0
    assert subprocess.run(importing, capture_output=True).returncode == 1


def test_a_release_that_does_not_exist_leaves_nothing(wheels, here, capsys):
    assert main(["run", "tiny.ipynb", "--with", "tiny-library==9"]) == 2
    assert "(from versions: 1.0, 2.0, 3.0)" in capsys.readouterr().err
    assert not (here / "results").exists()
    assert not [path for path in (here / "data/releases").iterdir() if path.is_dir()]


@pytest.mark.slow
def test_a_source_release_can_not_fetch_torch_to_build_itself(wheels, here, monkeypatch):
    write_source_release(wheels, ["torch"])
    with pytest.raises(InputError, match=r"(?s)could not be installed.*torch<0"):
        side_install(Release("tiny-library", "4.0"), print)


@pytest.mark.slow
def test_a_killed_install_is_not_taken_for_a_whole_one(wheels, here, monkeypatch):
    monkeypatch.setenv("MARK", str(here / "mark"))
    write_source_release(wheels, [])
    with start("run", "tiny.ipynb", "--with", "tiny-library==4.0") as process:
        try:
            wait_until((here / "mark").exists, process)
        finally:
            process.kill()
    # Its installer is still running.
    write_wheel(wheels, "4.0", "whole = True")
    try:
        folder = side_install(Release("tiny-library", "4.0"), print)
    finally:
        (here / "mark").unlink()
    assert (folder / "tiny_module.py").read_text() == "whole = True"
    assert [path for path in (here / "data/releases").iterdir() if path.is_dir()] == [folder.parent]


def test_what_a_release_can_not_run_is_not_run_and_the_rest_go_on(wheels, here):
    assert main(["run", "tiny.ipynb", "--with", "Tiny_Library==1.0"]) == 0
    result = load_result(*(here / "results").iterdir())
    assert [trial.outcome for trial in result.trials] == ["finished", "not run"]
    assert result.environment.versions["tiny-library"] == "1.0"
    assert result.rerun.endswith(" --with tiny-library==1.0")


@pytest.mark.slow
def test_the_lits_notebook_runs_on_its_threads_own_monai(here):
    assert main(["run", "lits_caching", "--size", "smoke", "--with", "monai==0.6.0"]) == 0
    result = load_result(*(here / "results").iterdir())
    ends = {v.name: v.trials[0].outcome for each in result.comparisons for v in each.variants}
    assert (ends["CacheDataset"], ends["MappedCacheDataset"]) == ("finished", "not run")
    assert result.environment.versions["monai"] == "0.6.0"
    assert "MAX_SEED" in str(result.stand_ins)
