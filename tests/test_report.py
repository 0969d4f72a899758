"""Text stays text, private names go, and a comment fits."""

import csv
import re
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repro.measure.environment import environment
from repro.records import Case, Claim, Result, Table
from repro.report import pages, text
from repro.report.folder import write_reports
from repro.report.privacy import Scrubber

PIECES = [*"<>&*_[]()!|\\#~$-+\n a1.", "<script>", "![x](y)", "&amp;", "</details>"]


def result(**fields):
    return Result(case=Case(name="c", title="T"), started="", environment=environment(), **fields)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), min_size=1).map("".join).filter(str.strip))
def test_text_in_a_table_or_a_line_reads_as_it_was_written(written):
    wanted = " ".join(written.split())
    [cell] = re.findall("<td>(.*)</td>", pages.to_html(text.grid(["a"], [[written]])))
    [line] = re.findall("^<p>(.*)</p>\n$", pages.to_html(text.inline(written)))
    assert unescape(cell) == unescape(line) == wanted


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, "`", "``"])).map("".join))
def test_only_code_spans_become_markup(written):
    page = pages.to_html(f"x {text.inline(written)} {text.inline('`<b>`')}")
    assert set(re.findall(r"</?(\w+)", page)) <= {"p", "code"}


def test_hostile_text_stays_text_in_every_file(tmp_path):
    hostile = "=1+1 <script>x</script> @someone"
    table = Table(title="../up", columns=["a", "b"], rows=[[hostile, "-2.5"]])
    claims = [Claim(claim=hostile, verdict="reproduced", evidence=hostile)]
    write_reports(tmp_path, result(tables=[table], claims=claims, fix="```\n<script>"))
    assert "<script" not in (tmp_path / "report.html").read_text()
    assert "@someone" not in (tmp_path / "report.md").read_text()
    with (tmp_path / "up.csv").open() as file:
        assert list(csv.reader(file))[1] == [f"'{hostile}", "-2.5"]


def test_a_comment_fits_however_many_tables():
    tables = [Table(title=f"t{i}", columns=["a"], rows=[["x" * 100]] * 50) for i in range(20)]
    comment = pages.comment(result(tables=tables))
    assert len(comment) < 60_000 and "**t0**" in comment and "more tables would not fit" in comment


@pytest.mark.parametrize(
    ("written", "posted"),
    [
        ("in /mnt/scans/xq.npy, then", "in <path>, then"),
        ("'~/xq/b' and other_scan.nii.gz", "'<path>' and <path>"),
        ("/srv/data/Zwyx Anna/ct.npy failed", "<path> failed"),
        ('load("/mnt/pacs/Ola Qvist/ct"), x', 'load("<path>"), x'),
        ("['Ola Qvist.nii.gz', 'b/Qvist.PNG', 'c']", "['<path>', '<path>', 'c']"),
        ("cohort/Qvist.npy or Qvist.scn", "<path> or <path>"),
        ("ZWYX's data", "<name>'s data"),
        ("13 patches/s in /dev/shm, a / b, https://github.com/a/b", None),
    ],
)
def test_scrubbing(written, posted):
    scrub = Scrubber()
    scrub.hide(["/srv/data/Zwyx Anna"])
    assert scrub(written) == (posted or written)
