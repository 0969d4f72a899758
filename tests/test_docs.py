"""The manual's Python snippets run, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

from repro.inputs.synthetic_slides import synthetic_slide
from repro.inputs.synthetic_volumes import ct_pair

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", filter(snippets, PAGES), ids=lambda page: page.stem)
def test_snippets_run(page, tmp_path, monkeypatch):
    for key, path in ct_pair((64, 64, 48)).items():
        shutil.copy(path, tmp_path / f"{key}.nii.gz")
    shutil.copy(synthetic_slide((2048, 2048)), tmp_path / "slide.tif")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for snippet in snippets(page):
        exec(compile(snippet, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("results/README.md")], ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
