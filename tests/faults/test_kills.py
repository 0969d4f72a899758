"""SIGKILL of each process of a run. The runner and kernel mid-trial are in `test_runner.py` too."""

import os
import signal

import psutil
import pytest

from repro.inputs.scratch import Scratch
from repro.records import load_result
from tests.faults.support import only_result, outcomes, survivors
from tests.notebooks import FINISH, MEASURE, repro, start_repro, write_notebook
from tests.sweeps.support import wait_until

pytestmark = pytest.mark.slow

VICTIMS = """
import torch

class Items:
    def __init__(self, victim):
        self.victim = victim

    def __len__(self):
        return 50

    def __getitem__(self, index):
        if index == 4 and self.victim:
            time.sleep(1)
            os.kill(self.victim(), signal.SIGKILL)
        return torch.zeros(9)

def loader(victim):
    trial, template = os.getpid(), os.getppid()
    pids = {"worker": os.getpid, "trial": lambda: trial, "template": lambda: template}
    return torch.utils.data.DataLoader(Items(pids.get(victim)), num_workers=1)

names = ["worker", "trial", "template", "nobody"]
case.compare("Main", {name: lambda name=name: loader(name) for name in names}, start_method="fork")
"""
WAITING = """
def waiting():
    yield 1
    open("waiting", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.05)
case.compare("Waiting", {"waiting": waiting})
"""


def test_a_killed_worker_trial_or_template_is_recorded_and_the_rest_go_on(here, temporary):
    write_notebook(here / "case.ipynb", VICTIMS, FINISH)
    code, output = repro("run", "case.ipynb")
    result = only_result()
    assert code == 0, output
    assert outcomes(result) == {
        "worker": "failed",
        "trial": "killed",
        "template": "killed",
        "nobody": "finished",
    }
    assert [trial.failure.signal for trial in result.trials[:2]] == ["SIGKILL"] * 2
    assert all(trial.memory for trial in result.trials)
    assert "killed: process died, SIGKILL" in next(here.glob("results/*/report.md")).read_text()
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("victim", ["runner", "kernel"])
def test_a_kill_while_the_kernel_starts(here, victim):
    write_notebook(here / "case.ipynb", "time.sleep(300)", FINISH)
    with start_repro("run", "case.ipynb") as runner:

        def kernels():
            children = psutil.Process(runner.pid).children()
            return [one for one in children if "ipykernel_launcher" in one.cmdline()]

        wait_until(kernels, runner)
        (runner if victim == "runner" else kernels()[0]).kill()
        assert runner.wait() == (-signal.SIGKILL if victim == "runner" else 1)
        assert not survivors()
        assert victim == "runner" or "kernel died" in runner.stdout.read().lower()
    assert only_result().status == ("interrupted" if victim == "runner" else "failed")


def test_a_killed_run_can_be_drawn_and_the_next_clears_up_after_it(here, temporary):
    write_notebook(here / "case.ipynb", MEASURE, WAITING, FINISH)
    with start_repro("run", "case.ipynb") as runner:
        wait_until((here / "waiting").exists, runner)
        runner.kill()
    assert not survivors()
    [killed] = (here / "results").iterdir()
    assert repro("report", killed)[0] == 0
    assert "not complete: interrupted" in (killed / "report.md").read_text()
    before = {file: file.read_bytes() for file in killed.iterdir()}
    (here / "go").touch()
    assert repro("run", "case.ipynb")[0] == 0
    assert {file: file.read_bytes() for file in killed.iterdir()} == before
    assert not list(temporary.iterdir())


def test_two_runs_at_once_both_finish_and_say_so(here):
    write_notebook(here / "case.ipynb", WAITING, FINISH)
    with start_repro("run", "case.ipynb") as first, start_repro("run", "case.ipynb") as second:
        try:
            wait_until(lambda: len(list(here.glob("results/*/result.json"))) == 2, first)
            wait_until((here / "waiting").exists, first)
        finally:
            (here / "go").touch()
        outputs = [runner.communicate()[0] for runner in (first, second)]
    results = [load_result(folder) for folder in (here / "results").iterdir()]
    assert [result.status for result in results] == ["complete"] * 2
    for said in (*outputs, *(str(result.limits) for result in results)):
        assert "Another run was going" in said


def test_only_an_abandoned_scratch_folder_is_removed(here):
    (here / "cache-of-mine").mkdir()
    if not (pid := os.fork()):
        _held = Scratch("cache-", here)
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)
    assert len(list(here.iterdir())) == 2
    one, other = Scratch("cache-", here), Scratch("cache-", here)
    with one, other:
        assert set(here.iterdir()) == {here / "cache-of-mine", one.path, other.path}
        assert one.others_in_use() == 1
