"""Options become points, and the points' results become one report. No notebook is run."""

from importlib import metadata

import pytest

from repro.analysis.across.sweep import Axis, sides_of, sweep_result, tidy
from repro.cli import main
from repro.records import Claim
from repro.report import reference
from repro.report.folder import write_run
from repro.runner.cases import find_notebook
from repro.runner.grid import make_grid
from tests.sweeps.support import result, rows, variant


def swept(axes, results, lead=""):
    endings = ["complete" if one else "not started" for one in results]
    blank = result().model_copy(update={"comparisons": []})
    return sweep_result(blank, axes, sides_of(axes, results), endings, [], lead)


def test_points_cover_the_grid_with_releases_turning_fastest():
    current = metadata.version("psutil")
    grid = make_grid(
        find_notebook("tiny.ipynb"), {"count": "3"}, ["workers=0,[1,2]"], ["psutil=5.0,current"], []
    )
    assert [(point.values, str(*point.releases)) for point in grid.points] == [
        ({"count": 3, "workers": workers}, f"psutil=={version}")
        for workers in ([0], [1, 2])
        for version in ("5.0", current)
    ]
    assert grid.command.endswith(
        f"-p count 3 --grid 'workers=0,[1,2]' --versions psutil=5.0,{current}"
    )


def test_swept_paths_get_placeholders():
    grid = make_grid(find_notebook("tiny.ipynb"), {}, ["source=/mri/Ames,/mri/Birk"], [], [])
    assert [point.label for point in grid.points] == ["source $SOURCE_1", "source $SOURCE_2"]
    assert grid.command.endswith('--grid "source=$SOURCE_1,$SOURCE_2"')


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "nothing to sweep"),
        ("--grid count", "is not NAME=V1,V2"),
        ("--grid count=1,,2", "is not NAME=V1,V2"),
        ("--grid cuont=1,2", "Did you mean count?"),
        ("--grid count=1,two", "parameter count is 'two'"),
        ("--grid count=1,01", "has a value twice"),
        ("--grid count=1,2 -p count 3", "count is set twice"),
        ("--versions monai==1.1.0", "is not NAME=V1,V2"),
        ("--versions monai=old", "is not a release"),
        ("--versions monai=1.1.0 --with MONAI==0.6.0", "monai is set twice"),
        ("--versions absent-library=current", "has no current release"),
        ("--grid count=1,2 --cores 8", "need --executor slurm"),
        ("--grid count=1,2 --executor slurm", "not on PATH: sbatch, srun, squeue, scancel"),
        ("--grid count=1,2 --out tiny.ipynb", "Choose another with --out"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(here, monkeypatch, capsys, options, message):
    monkeypatch.setenv("PATH", str(here))
    assert main(["sweep", "tiny.ipynb", *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (here / "results").exists()


def test_names_the_release_that_changed_it_past_a_missing_point():
    axis = Axis("monai", ["1", "2", "3", "4"])
    found = swept([axis], [result(variant(1)), result(variant(1)), None, result(variant(3))])
    assert found.summary["Time"] == "“loader”: epoch 3× slower in monai 4 than in monai 2."
    assert (found.status, found.failure.kind) == ("failed", "1 of 4 points")
    (panel,) = found.figures[0].panels
    assert (panel.x_names, panel.series[0].x) == (axis.labels, [0, 1, 3])
    assert panel.series[0].y == [1, 1, 3]


def test_the_verdict_is_on_the_leading_comparison_and_on_claims_that_turn():
    def point(epoch_s, *verdicts):
        claims = [Claim(claim=f"No. {n}.", verdict=v, evidence="") for n, v in enumerate(verdicts)]
        one = result(variant(epoch_s, "a"), variant(epoch_s, "b"), title="First", claims=claims)
        one.comparisons += result(variant(epoch_s**2), title="Last").comparisons
        return one

    points = [point(2, "reproduced", "inconclusive"), point(1, "not reproduced", "reproduced")]
    found = swept([Axis("lib", ["1", "2"])], points, lead="fir")
    assert found.summary["Claims"] == "“No. 0” becomes not reproduced in lib 2."
    assert found.summary["Time"] == (
        "In lib 2 against lib 1, “a”: epoch 2× faster; “b”: epoch 2× faster."
    )
    assert found.summary["Elsewhere"].endswith(": 1.") and found.rerun.endswith(" --lead fir")
    unled = swept([Axis("lib", ["1", "2"])], points, lead="absent")
    assert [one.tables[0].title for one in (found, unled)] == ["First", "Last"]
    assert "absent" not in unled.rerun


def test_each_point_is_judged_against_one_that_differs_in_one_setting():
    axes = [Axis("n", ["1", "2"], [1, 2]), Axis("lib", ["a", "b"])]
    found = swept(axes, [result(variant(epoch_s)) for epoch_s in (1, 3, 2, 8)])
    assert [(row["Against"], row["Epoch change"]) for row in rows(found, "Loading")] == [
        ("", ""),
        ("lib a", "3× slower"),
        ("n 1", "2× slower"),
        ("lib a", "4× slower"),
    ]
    titles = {figure.title for figure in found.figures}
    assert {f"{m} against {a}" for m in ("Epoch", "Peak PSS") for a in ("n", "lib")} <= titles


def test_growth_is_the_power_of_the_parameter():
    sizes = [8, 2, 4]
    results = [result(variant(n**2, "square"), variant(5, "flat")) for n in sizes]
    found = swept([Axis("side", list(map(str, sizes)), sizes)], results)
    assert [row["Epoch"] for row in rows(found, "How it grows")] == ["2.00", "0.00"]
    assert found.figures[0].panels[0].series[0].x == [2, 4, 8]


def test_tidy_has_a_row_for_each_measure_of_each_trial():
    results = [result(variant(2)), result(variant(4, outcome="time cap", repeats=1))]
    table = tidy(sides_of([Axis("n", ["1", "2"], [1, 2])], results))
    assert table.columns[:2] == ["point", "n"]
    assert [row[1:] for row in table.rows if row[-2] == "epoch_s"] == [
        ["1", "Loading", "loader", "0", "finished", "epoch_s", "2"],
        ["1", "Loading", "loader", "1", "finished", "epoch_s", "1.98"],
        ["1", "Loading", "loader", "2", "finished", "epoch_s", "2.02"],
        ["2", "Loading", "loader", "0", "time cap", "epoch_s", "4"],
    ]
    assert {row[-1] for row in table.rows if row[-2] == "cpu_user_s"} == {""}


def test_a_kept_sweep_shows_its_table_on_the_front_page(here):
    results = [result(variant(epoch_s), synthetic=True) for epoch_s in (2, 1)]
    found = swept([Axis("monai", ["1.1", "1.6"])], results)
    del found.figures[1:]
    (here / "run/points/1").mkdir(parents=True)
    for name in ("measurements.csv", "points/1/report.md", "points/1/result.json"):
        (here / "run" / name).write_text(name)
    write_run(here / "run", found)
    reference.keep(here / "run")
    kept = here / "results/reference/case"
    assert (kept / "measurements.csv").read_text() == "measurements.csv"
    assert [file.name for file in (kept / "points/1").iterdir()] == ["report.md"]
    assert "| loader | 1.6 | 1\xa0s (990\xa0ms–1.01\xa0s) | 2× faster |" in reference.front_page()
