"""Every notebook in `notebooks/` runs at smoke size, and its folder is what the design promises."""

import getpass
import json
import re
from pathlib import Path

import nbformat
import pytest

from repro.records import load_result
from repro.report.privacy import private_cells
from repro.runner.cases import read_notebook
from tests.notebooks import repro

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def run(tmp_path, *words):
    code, output = repro("run", *words, "--size", "smoke", "--out", tmp_path / "runs")
    assert code == 0, output
    [folder] = (tmp_path / "runs").iterdir()
    result = load_result(folder)
    assert result.status == "complete"
    assert not [t for t in result.trials if t.outcome in ("failed", "killed", "not run")], output
    return folder, result


@each_notebook
def test_it_is_stored_without_outputs_and_declares_its_case(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert notebook.cells[0].source.startswith(f"# {notebook.metadata.repro.title}\n")


@each_notebook
def test_it_runs_at_smoke_size(path, tmp_path):
    folder, result = run(tmp_path, path.stem)
    assert list(result.summary) == ["Symptom", "Cause", "Fix"]
    assert result.claims or not result.case.thread
    assert json.loads((folder / "result.json").read_text())["peak_pss_bytes"] > 0
    comment = (folder / "report.md").read_text()
    target = path.stem if read_notebook(path).is_shipped else "notebook.ipynb"
    assert f"repro run {target} --size smoke" in comment and len(comment) < 60_000
    assert not re.search(r"\bnan\b", comment)
    assert len(list(folder.glob("*.png"))) == len(result.figures) > 0
    executed = nbformat.read(folder / "notebook.ipynb", 4)
    nbformat.validate(executed)
    cells = nbformat.read(path, 4).cells
    public = {c.source for c, hidden in zip(cells, private_cells(cells), strict=True) if not hidden}
    assert public <= {cell.source for cell in executed.cells}
    for file in folder.iterdir():
        for private in (str(tmp_path), str(ROOT), f"/{getpass.getuser()}/"):
            assert private.encode() not in file.read_bytes(), file.name
    assert "<name>" not in result.model_dump_json() and "<path>" not in result.model_dump_json()


@pytest.mark.slow
def test_the_first_investigation_runs_on_a_real_ct(samples, tmp_path):
    ct = samples / "volumes" / "totalseg"
    files = ["-p", "images", ct / "example_ct.nii.gz"]
    files += ["-p", "labels", ct / "example_seg_fast_force_split.nii.gz"]
    folder, result = run(tmp_path, "elastic_starvation", *files)
    assert "-p like 122x101x112:int32:uint8:3x3x3:nii.gz:1" in result.rerun_synthetic
    assert not any(b"example_ct" in file.read_bytes() for file in folder.iterdir())


@pytest.mark.slow
def test_a_new_notebook_works_as_written(tmp_path):
    assert repro("new", "my_case", cwd=tmp_path)[0] == 0
    assert run(tmp_path, tmp_path / "my_case.ipynb")[1].case.name == "my_case"
    assert repro("new", "my_case", cwd=tmp_path) == (
        2,
        "repro: my_case.ipynb exists already: choose another name\n",
    )
