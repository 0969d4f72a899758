"""Which folder a sweep goes on with. Old measurements must never pass for new ones."""

import pytest

from repro.report.folder import save_result
from repro.runner.cases import find_notebook
from repro.runner.grid import make_grid
from repro.runner.sweep import opened, run_sweep
from tests.sweeps.support import result


def attempt(here, finish, place="here", fresh=False, given=None):
    """Complete the first `finish` missing points. Returns the folder and what was missing."""
    missing = []

    def execute(sweep, tasks):
        missing.extend(task.point.number for task in tasks)
        for task in tasks[:finish]:
            task.folder.mkdir()
            save_result(task.folder, result())

    grid = make_grid(find_notebook("tiny.ipynb"), given or {}, ["count=1,2"], [], [])
    with opened(grid, here / "results", place, fresh, print) as sweep:
        run_sweep(sweep, execute)
    return sweep.folder, missing


def test_an_unfinished_sweep_goes_on_and_a_finished_one_is_left_alone(here):
    first, _ = attempt(here, 1)
    assert attempt(here, 1) == (first, [2])
    second, missing = attempt(here, 0)
    assert (second != first, missing) == (True, [1, 2])


def test_a_damaged_point_is_run_again(here):
    folder, _ = attempt(here, 1)
    (folder / "points/1/result.json").write_text("{")
    assert attempt(here, 0) == (folder, [1, 2])


@pytest.mark.parametrize("change", ["fresh", "place", "given", "notebook", "library", "threads"])
def test_a_change_starts_a_new_sweep(here, monkeypatch, change):
    first, _ = attempt(here, 1)
    options = {"fresh": True, "place": "there", "given": {"size": "smoke"}}
    if change == "notebook":
        (here / "tiny.ipynb").write_text(
            (here / "tiny.ipynb").read_text().replace("2, 2)", "2, 3)")
        )
    if change == "library":
        monkeypatch.setattr("repro.runner.sweep.installed_version", lambda name: "99")
    if change == "threads":
        monkeypatch.setenv("OMP_NUM_THREADS", "77")
    second, missing = attempt(here, 0, **{k: v for k, v in options.items() if k == change})
    assert (second != first, missing) == (True, [1, 2])
