"""Against the one-node Slurm that `.ci/slurm` starts, and never against a real cluster."""

import os
import subprocess

import pytest

from repro.cli import main
from repro.records import load_result
from tests.sweeps.support import rows, start, started, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "loader-repro-slurm" not in os.environ.get("SLURM_CONF", ""),
        reason="needs a Slurm: as root, export SLURM_CONF=$(.ci/slurm start)",
    ),
]
SWEEP = ["sweep", "tiny.ipynb", "--executor", "slurm", "--cores", "1", "--memory", "0.5"]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def queue(fields="%i"):
    return slurm("squeue", "--noheader", "--sort=i", f"--format={fields}").splitlines()


@pytest.fixture(autouse=True)
def no_jobs_left():
    yield
    slurm("scancel", "--partition=test")


def test_jobs_outlive_the_command_and_the_same_command_gathers_them(wheels, here):
    command = [*SWEEP, "--partition", "test", "--time", "7", "--with", "tiny-library==3.0"]
    command += ["--grid", "fault=hang,none"]
    with start(*command) as process:
        try:
            wait_until(lambda: started(here) and len(queue()) == 2, process)
        finally:
            process.kill()
    # There are cores and memory enough for both, and still the second waits.
    assert queue("%T %P %l %m") == ["RUNNING test 7:00 512M", "PENDING test 7:00 512M"]
    jobs = queue()
    (here / "go").touch()
    assert main(command) == 0
    assert started(here) == ["2 hang", "2 none"]
    (folder,) = (here / "results").glob("tiny-sweep-*")
    points = [load_result(folder / "points" / number) for number in "12"]
    assert [point.trials[0].notes["job"] for point in points] == jobs
    assert load_result(folder).environment.versions["tiny-library"] == "3.0"
    for file in (file for file in folder.rglob("*") if file.is_file()):
        assert bytes(here) not in file.read_bytes()


def test_a_killed_job_fails_only_its_point(here):
    with start(*SWEEP, "--grid", "fault=hang,none") as process:
        try:
            wait_until(lambda: started(here), process)
            slurm("scancel", "--signal=KILL", queue()[0])
            output = process.communicate()[0]
        finally:
            process.kill()
    assert process.returncode == 1
    assert "The job's log is" in output
    points = rows(load_result(*(here / "results").glob("tiny-sweep-*")), "Points")
    assert [row["Status"] == "complete" for row in points] == [False, True]


def test_an_interrupt_cancels_the_jobs(here):
    with start(*SWEEP, "-p", "fault", "hang", "--grid", "count=1,2") as process:
        try:
            wait_until(lambda: started(here) and len(queue()) == 2, process)
        finally:
            process.terminate()
        process.communicate()
    assert process.returncode == 130
    assert set(queue("%T")) <= {"COMPLETING"}
    assert started(here) == ["1 hang"]


@pytest.mark.parametrize(
    ("option", "message"),
    [(["--partition", "absent"], "nvalid partition"), (["--gpus", "1"], "(gres)")],
)
def test_what_slurm_refuses_is_passed_on(capsys, option, message):
    assert main([*SWEEP, "--grid", "count=1,2", *option]) == 2
    assert message in capsys.readouterr().err
