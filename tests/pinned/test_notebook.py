"""The notebook's CUDA branch, run on a CPU with the stand-in of this folder."""

import json
from pathlib import Path

import nbformat
import pytest

from repro.analysis import units
from repro.records import load_result
from repro.runner.cases import find_notebook, read_notebook
from repro.runner.run import run_notebook
from tests.pinned.stand_in import NAME

pytestmark = pytest.mark.slow

PRETEND = f"""
import sys
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.pinned import stand_in
stand_in.install()
Pipeline = stand_in.pipeline
"""
# One process settles nothing, so the verdict is given again on records with a planted slow-down.
PLANT = """
import os, pathlib
pathlib.Path(os.environ["REPRO_RUN"], "measured.json").write_text(case.result.model_dump_json())
for run in runs.values():
    for setting, variant in run.items():
        trial, slow = variant.trials[0], setting.pin and setting.varying and setting.advice
        for index, epoch in enumerate(trial.loader.epochs):
            epoch.wait_s, epoch.step_s = 1 + 2 * index * slow, 0
        for sample in trial.samples:
            sample.kernel, sample.cpu_system_s = {"compact_stall": 50 * slow}, 1 + 9 * slow
        variant.trials *= 3
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    notebook = nbformat.read(find_notebook("pinned_memory").path, 4)
    notebook.metadata.repro.title = f"A test with {NAME}"
    cells, code = notebook.cells, nbformat.v4.new_code_cell
    start = next(i for i, cell in enumerate(cells) if "= Investigation(" in cell.source)
    verdict = next(i for i, cell in enumerate(cells) if cell.source.startswith("## Verdict"))
    notebook.cells = [
        *cells[:start],
        code(PRETEND),
        cells[start],
        code("case.stand_in(stand_in.NAME)"),
        *cells[start + 1 :],
        code(PLANT),
        *(code(cell.source) for cell in cells[verdict:] if cell.cell_type == "code"),
    ]
    nbformat.write(notebook, folder / "stand_in.ipynb")
    done = run_notebook(read_notebook(folder / "stand_in.ipynb"), {"size": "smoke"}, folder)
    assert done.result.status == "complete", done.error
    return done


@pytest.fixture(scope="module")
def measured(run):
    return load_result(run.folder / "measured.json")


def rows(result, title):
    table = next(table for table in result.tables if table.title.startswith(title))
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]


def test_every_combination_runs_as_it_is_named(measured):
    for comparison in measured.comparisons[:2]:
        assert len({variant.name for variant in comparison.variants}) == 17
        for variant in comparison.variants:
            (trial,), words = variant.finished, variant.name.split(", ")
            sizes = {tuple(batch) for epoch in trial.notes["order"] for batch in epoch}
            assert trial.loader.pin_memory == ("pinned" in words) == (trial.notes["pool"] > 0)
            assert trial.loader.persistent == ("persistent" in words)
            assert trial.notes["huge_page_advice"] == ("0" if "no huge pages" in words else "1")
            assert (len(sizes) == 1) == ("fixed" in words)
            assert len(trial.notes["pool_by_epoch"]) == len(trial.loader.epochs) == 3


def test_the_sizes_taken_from_headers_are_those_of_the_batches(measured):
    for comparison in measured.comparisons[:2]:
        sizes = [sum(batch) for batch in comparison.variants[0].trials[0].notes["order"][0]]
        spread = f"{len(sizes)} of {units.size(min(sizes))} to {units.size(max(sizes))}"
        assert spread in measured.data


def test_the_model_is_checked_against_the_pool(measured):
    checks = rows(measured, "The model against")
    assert [row["Batches"] for row in checks] == ["volumes", "slides"]
    for row in checks:
        assert "torch 2.13" in row["Matches to the byte"]
        assert "torch up to 1.10" not in row["Matches to the byte"]
        assert row["Loaders within the model's range"] == "8 of 8"


def test_the_gain_and_both_ways_of_emptying_are_measured(measured):
    for row in rows(measured, "What pinning gains"):
        assert row["Same data"] == "yes"
        assert row["Copy to the GPU"].endswith("s")
        assert row["After empty_cache()"] == row["Pool at the end"]
        assert row["After empty_host_cache()"] == "0 B"


def test_with_cuda_nothing_says_that_there_was_no_gpu(measured):
    assert len(measured.claims) == 7
    assert "needs CUDA" not in {claim.verdict for claim in measured.claims}
    assert "had no GPU" not in json.dumps([measured.summary, measured.limits])
    assert "no slow-down" in measured.summary["Cause"]


def test_a_planted_slow_down_is_found_with_its_mechanism_and_cures(run):
    verdicts = {claim.claim: claim.verdict for claim in run.result.claims}
    assert {verdict for claim, verdict in verdicts.items() if "GridPatch" not in claim} == {
        "reproduced"
    }
    assert "compaction" in run.result.summary["Cause"]
    fix = run.result.summary["Fix"]
    assert all(cure in fix for cure in ("unpinned", "fixed", "no huge pages"))
    assert "persistent" not in fix


def test_the_report_can_not_pass_for_a_cuda_result(run):
    report = (run.folder / "report.md").read_text()
    assert NAME in report.partition("\n")[0]
    assert NAME in run.result.stand_ins
    assert all(NAME in figure.note for figure in run.result.figures if "Measured" in figure.title)
