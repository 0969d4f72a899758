"""The notebook on a user's own loader, whose folder must be safe to post."""

import nbformat
import pytest

from repro.records import load_result
from repro.report.privacy import _shipped_text
from repro.runner.cases import find_notebook
from tests.notebooks import repro

LOADER = """
import time
from torch.utils.data import DataLoader, Dataset

class Scans(Dataset):
    folder = "cohort/Hildegard_Okonkwo"

    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.05)
        return {"number": index, "patient": self.folder}

def make_loader():
    return DataLoader(Scans())
"""


def with_cell(path, source):
    notebook = nbformat.read(find_notebook("your_pipeline").path, 4)
    at = next(
        i for i, cell in enumerate(notebook.cells) if "private" in cell.metadata.get("tags", ())
    )
    notebook.cells.insert(at + 2, nbformat.v4.new_code_cell(source))
    nbformat.write(notebook, path)
    return path


def run(tmp_path, *words):
    words = [*words, "--size", "smoke", "-p", "minutes", 2, "-p", "max_workers", 2]
    code, output = repro("run", *words, "--out", tmp_path / "runs")
    assert code == 0, output
    [folder] = (tmp_path / "runs").iterdir()
    for file in folder.iterdir():
        for private in ("Hildegard", "Okonkwo", "Szymanski", str(tmp_path)):
            assert private.encode() not in file.read_bytes(), file.name
    return load_result(folder)


def test_what_a_user_types_into_a_shipped_notebook_is_not_taken_for_ours(tmp_path):
    text = _shipped_text(with_cell(tmp_path / "edited.ipynb", LOADER))
    assert "Hildegard" not in text
    assert "A short pilot run" in text


@pytest.mark.slow
@pytest.mark.parametrize("where", ["a file", "a cell"])
def test_a_loader_that_waits_for_its_files_gets_workers(tmp_path, where):
    if where == "a file":
        (tmp_path / "Szymanski.py").write_text(LOADER)
        result = run(
            tmp_path, "your_pipeline", "-p", "loader", tmp_path / "Szymanski.py:make_loader"
        )
        assert '"$LOADER"' in result.rerun
    else:
        result = run(tmp_path, with_cell(tmp_path / "mine.ipynb", LOADER))
    assert not result.synthetic and where in result.data
    tried = result.comparisons[1].variants
    assert {variant.trials[0].loader.workers for variant in tried} == {0, 1, 2}
    assert all(variant.trials[0].loader.dataset == "Scans" for variant in tried)
    assert result.fix.startswith("DataLoader(..., num_workers=")


@pytest.mark.slow
def test_a_loader_that_fails_is_reported_without_its_message(tmp_path):
    failing = LOADER.replace("time.sleep(0.05)", "raise KeyError(self.folder)")
    result = run(tmp_path, with_cell(tmp_path / "mine.ipynb", failing))
    assert "KeyError" in result.summary["Symptom"]
    assert result.summary["Fix"].startswith("No setting was tried")
