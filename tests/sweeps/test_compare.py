import csv
import json
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.analysis.across.compare import compare
from repro.cli import main
from repro.records import Case, Claim, load_result
from repro.records.result import MAX_BYTES
from repro.report.folder import save_result
from tests.sweeps.support import result, rows, variant


def judged(*results, tolerance=0.1):
    return compare(results, "now", tolerance)


def saved(folder, one):
    folder.mkdir(parents=True)
    save_result(folder, one)
    return str(folder)


@pytest.mark.parametrize(
    ("epoch_s", "repeats", "expected"),
    [
        (0.5, 3, "2× faster"),
        (2, 3, "2× slower"),
        (1.01, 3, "inconclusive (within 4%)"),
        (2, 1, "inconclusive (+100%)"),
    ],
)
def test_calls_a_change_only_when_the_repeats_bear_it_out(epoch_s, repeats, expected):
    found = judged(result(variant(1)), result(variant(epoch_s, repeats=repeats)))
    assert rows(found.result, "Loading")[1]["Epoch change"] == expected
    assert bool(found.regressions) == ("slower" in expected)


@given(st.floats(0.01, 100))
def test_another_machine_is_never_faster_or_slower(epoch_s):
    found = judged(result(variant(1)), result(variant(epoch_s, pss_mib=900), cpu="EPYC"))
    row = rows(found.result, "Loading")[1]
    assert (row["Epoch change"], row["Peak PSS change"]) == ("inconclusive", "inconclusive")
    assert (found.regressions, found.blind) == ([], "another machine")


def test_gains_within_each_run_are_compared_across_machines():
    slow = result(variant(8, "reported"), variant(2, "fixed"))
    fast = result(variant(2, "reported"), variant(1, "fixed"), cpu="EPYC")
    assert rows(judged(slow, fast).result, "Epoch against “reported”, within each run") == [
        {"Variant": "fixed", "Run A": "4× faster", "Run B": "2× faster"}
    ]


def test_says_what_differs_and_only_that():
    before = result(
        variant(1), parameters={"n": 4, "k": 1}, versions={"monai": "1.1", "torch": "2"}
    )
    after = result(
        variant(2, samples=8), parameters={"n": 8, "k": 1}, versions={"monai": "1.6", "torch": "2"}
    )
    found = judged(before, after).result
    assert [list(row.values()) for row in rows(found, "What differs")] == [
        ["parameter n", "4", "8"],
        ["monai", "1.1", "1.6"],
    ]
    assert (found.parameters, found.environment.versions) == ({"k": 1}, {"torch": "2"})
    assert rows(found, "Loading")[1]["Note"] == "8 samples an epoch, against 4"


def test_numbers_in_names_are_ignored_unless_they_tell_variants_apart():
    before = result(variant(1, "2 workers"), variant(1, "k=1"), variant(4, "k=2"), title="9 files")
    after = result(variant(2, "4 workers"), variant(4, "k=2"), title="1,000 files")
    found = rows(judged(before, after).result, "N files")
    assert [(r["Variant"], r["Epoch change"], r["Note"]) for r in found if r["Run"] == "B"] == [
        ("4 workers", "2× slower", ""),
        ("k=1", "", "not measured"),
        ("k=2", "inconclusive (within 3%)", ""),
    ]


def test_a_set_up_of_milliseconds_is_not_a_regression_and_one_of_seconds_is():
    def with_setup(setup_s):
        one = variant(1)
        for index, trial in enumerate(one.trials):
            trial.setup_s = setup_s * (1 + index / 100)
        return result(one)

    assert not judged(with_setup(0.001), with_setup(0.004)).regressions
    assert "set-up 4× slower" in judged(with_setup(1), with_setup(4)).regressions[0]


@pytest.mark.parametrize(
    ("after", "options", "code"),
    [
        (result(variant(0.5)), [], 0),
        (result(variant(1.3)), [], 1),
        (result(variant(1.3)), ["--tolerance", "50"], 0),
        (result(variant(1, pss_mib=200)), [], 1),
        (result(variant(0.5, outcome="memory cap")), [], 1),
        (result(variant(0.5, outcome="not run")), [], 1),
        (result(variant(1), status="failed"), [], 1),
        (result(variant(9), cpu="EPYC"), [], 3),
        (result(variant(9, repeats=2)), [], 3),
        (result(variant(9, "renamed")), [], 3),
    ],
)
def test_exit_code_for_ci(here, monkeypatch, after, options, code):
    monkeypatch.setattr("repro.report.figures.draw", lambda figure, colours: b"")  # It is slow.
    runs = [saved(here / "a", result(variant(1))), saved(here / "b", after)]
    assert main(["compare", *runs, "--fail-on-regression", *options]) == code
    assert main(["compare", *runs]) == 0


def test_a_folder_of_single_runs_counts_as_repeats(here, capsys):
    for index, jitter in enumerate((1, 1.01, 0.99)):
        saved(here / "before" / str(index), result(variant(2 * jitter, repeats=1)))
        saved(here / "after" / str(index), result(variant(jitter, repeats=1)))
    assert main(["compare", "before", "after"]) == 0
    assert "epoch 2× faster in Run B" in capsys.readouterr().out
    saved(here / "after" / "odd", result(variant(1), cpu="EPYC"))
    assert main(["compare", "before", "after"]) == 2
    assert "not repeats: they differ in CPU" in capsys.readouterr().err


def _edited(old, new):
    return result(variant(1)).model_dump_json().replace(old, new).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b"[]", "no format number"),
        (b'{"format": 1}', "is broken at 'case'"),
        (b'{"format": 99}', "upgrade loader-repro"),
        (None, "larger than a result can be"),
        (result().model_dump_json().encode(), "holds no measurements"),
        (_edited('"private_bytes":1', '"private_bytes":1' + "0" * 400), "no measurement gives"),
        (_edited('"wait_s":1.0,', '"wait_s":Infinity,'), "no measurement gives"),
        (_edited('"wait_s":1.0,', '"wait_s":-1,'), "no measurement gives"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(here, capsys, content, message):
    with (here / "theirs.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1) if content is None else file.write(content)
    assert main(["compare", saved(here / "a", result(variant(1))), "theirs.json"]) == 2
    assert message in capsys.readouterr().err
    assert not (here / "results").exists()


def test_a_strangers_text_stays_text(here, capsys):
    odd = "=1+1 <script>x</script> [a](b) ![c](d) | @someone \x1b[2J [bold] $\\x$"
    theirs = result(
        variant(1, odd),
        title=odd,
        cpu=odd,
        versions={odd: odd},
        case=Case(name=odd, title=odd, thread=odd, url="javascript:x"),
        parameters={odd: odd},
        claims=[Claim(claim=odd, verdict="reproduced", evidence=odd)],
        stand_ins=[odd],
        limits=[odd],
        rerun="their-command",
    )
    runs = [
        saved(here / "patient-7", theirs),
        saved(here / "b", result(variant(1, odd), title=odd)),
    ]
    assert main(["compare", *runs]) == 0
    assert "\x1b" not in capsys.readouterr().out
    (folder,) = (here / "results").iterdir()
    tags = []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.append(tag)

    page, comment = ((folder / f"report.{kind}").read_text() for kind in ("html", "md"))
    Page().feed(page)
    assert "&lt;script&gt;" in page
    assert (tags.count("script"), tags.count("a"), tags.count("img")) == (0, 0, 1)
    assert "@someone" not in comment
    cells = [
        cell
        for file in folder.glob("*.csv")
        for row in csv.reader(file.read_text().splitlines())
        for cell in row
    ]
    assert any(cell.startswith("'=1+1") for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)
    record = json.dumps(load_result(folder).model_dump())
    assert "patient-7" not in record
    assert "their-command" not in record
