"""What a release stored opens, whole, in every later one. Never change a file in `formats/`."""

import gzip
import json
from pathlib import Path

import pytest

from repro.records import load_result
from repro.records.result import FORMAT
from tests.notebooks import repro

SAVED = sorted(Path(__file__).with_name("formats").glob("*.json.gz"))


def assert_kept(old, new, where=""):
    if isinstance(old, dict):
        for key, value in old.items():
            assert_kept(value, new[key], f"{where}/{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_kept(*pair, f"{where}/{index}")
    else:
        assert new == old, where


def test_the_current_format_has_a_saved_example():
    assert any(path.name.startswith(f"{FORMAT}-") for path in SAVED)


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.name)
def test_a_saved_result_loses_nothing_and_is_drawn_again(path, tmp_path):
    content = gzip.decompress(path.read_bytes())
    (tmp_path / "result.json").write_bytes(content)
    result = load_result(tmp_path)
    assert_kept(json.loads(content), json.loads(result.model_dump_json()))
    code, output = repro("report", tmp_path)
    assert code == 0, output
    assert len(list(tmp_path.glob("*.png"))) == len(result.figures) > 0
    assert f"**{next(iter(result.summary))}:**" in (tmp_path / "report.md").read_text()
