"""The rules on records saved from the scoreboard's scripts, and its scoring."""

import ast

import pytest

from benchmarks import bench_diagnosis
from benchmarks.bench_diagnosis import BOARD, SCRIPTS, TOLERANCE, Script, findings, score
from repro.analysis import metrics
from tests.diagnosis import saved

FAULTY = [script for script in BOARD if script.cause]


def name(script):
    return script.name


def test_every_script_is_on_the_board():
    assert {path.stem for path in SCRIPTS.glob("*.py")} == set(map(name, BOARD))


@pytest.mark.parametrize("script", FAULTY, ids=name)
def test_the_planted_cause_comes_first_with_a_fix_that_is_python(script):
    found = findings(saved.load(script.name))
    assert found[0].cause == script.cause
    assert script.culprit in found[0].culprit
    assert all(finding.fix and ast.parse(finding.fix) for finding in found)
    assert not any("not available" in finding.evidence for finding in found)


@pytest.mark.parametrize("script", BOARD, ids=name)
def test_twins_and_healthy_scripts_have_no_finding(script):
    assert findings(saved.load(script.runs[-1])) == []


@pytest.mark.parametrize("script", [one for one in FAULTY if one.predicts], ids=name)
def test_the_twin_measures_what_was_predicted(script):
    faulty, twin = map(saved.load, script.runs)
    measured_s = metrics.EPOCH(twin.trials[0])
    assert findings(faulty)[0].predicted_epoch_s == pytest.approx(measured_s, rel=TOLERANCE)


def test_the_score_counts_a_wrong_cause_and_a_false_alarm(monkeypatch, tmp_path):
    monkeypatch.setattr(bench_diagnosis, "watched", lambda run, folder: saved.load(run))
    mislabelled = Script("xray_denoise", "hang"), Script("debug_history")
    causes, alarms = score(tmp_path, mislabelled, "")
    assert (causes.met, alarms.met) == (False, False)
    assert "debug_history: memory-leak" in alarms.result


@pytest.mark.slow
@pytest.mark.parametrize("run", ["xray_denoise", "debug_history", "own_generator"])
def test_a_fresh_record_gives_the_cause_that_the_saved_one_does(run, tmp_path):
    fresh = findings(bench_diagnosis.watched(run, tmp_path))
    assert findings(saved.load(run))[0].cause in [finding.cause for finding in fresh]
