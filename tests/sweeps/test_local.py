"""Whole sweeps of the tiny notebook, through the command line."""

import csv
import signal

import pytest

from repro.cli import main
from repro.records import load_result
from tests.sweeps.support import rows, start, started, wait_until


def sweeps(here):
    return sorted((here / "results").glob("tiny-sweep-*"))


def test_a_failed_point_does_not_end_it_and_no_path_is_posted(here, capsys):
    command = ["sweep", "tiny.ipynb", "--grid", "fault=raise,none", "-p", "source", "/mri/Zebedee"]
    assert main(command) == 1
    assert "fault raise failed" in capsys.readouterr().err
    (folder,) = sweeps(here)
    statuses = [row["Status"] for row in rows(load_result(folder), "Points")]
    assert statuses == ["failed: KeyError", "complete"]
    with (folder / "measurements.csv").open() as file:
        found = [row for row in csv.DictReader(file) if row["measure"] == "peak_pss_bytes"]
    assert [(row["fault"], float(row["value"])) for row in found] == [
        ("none", trial.peak.pss_bytes) for trial in load_result(folder / "points/2").trials
    ]
    for file in (file for file in folder.rglob("*") if file.is_file()):
        assert b"Zebedee" not in file.read_bytes()
        assert bytes(here) not in file.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
def test_after_a_kill_the_same_command_runs_only_what_is_missing(here, capsys, stop):
    command = ["sweep", "tiny.ipynb", "--grid", "fault=none,hang"]
    with start(*command) as process:
        try:
            wait_until(lambda: len(started(here)) == 2, process)
            assert main(command) == 2
            assert "running already" in capsys.readouterr().err
        finally:
            process.send_signal(stop)
        output = process.communicate()[0]
    assert process.returncode == (130 if stop == signal.SIGTERM else -stop)
    assert "[1/2] fault hang (about " in output
    (folder,) = sweeps(here)
    assert load_result(folder).status == "interrupted"
    assert (folder / "report.md").exists() == (stop == signal.SIGTERM)
    (here / "go").touch()
    assert main(command) == 0
    assert started(here) == ["2 none", "2 hang", "2 hang"]
    assert sweeps(here) == [folder]
    assert "2 of 2 points are complete" in (folder / "report.md").read_text()


@pytest.mark.slow
def test_each_point_imports_its_own_release_and_a_missing_one_is_passed_over(wheels, here):
    assert main(["sweep", "tiny.ipynb", "--versions", "tiny-library=1.0,9,3.0"]) == 1
    result = load_result(*sweeps(here))
    assert [(row["tiny-library as imported"], row["Status"]) for row in rows(result, "Points")] == [
        ("1.0", "complete"),
        ("", "a release could not be installed"),
        ("3.0", "complete"),
    ]
    assert "“library” in tiny-library 1.0 (not run: AttributeError)" in str(result.summary)
