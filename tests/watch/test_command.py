"""`repro watch` as a shell sees it."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from repro.cli import main
from repro.records import load_result
from tests.watch.support import REPRO, follow, run_folder, start_watch, trial_of, write

TRAINING = """
    import hashlib, random, sys, time
    import numpy as np, torch
    from torch.utils.data import DataLoader

    class Scans:
        def __init__(self):
            self.rng = np.random.default_rng(1)
        def __len__(self):
            return 12
        def __getitem__(self, i):
            time.sleep(0.01)
            draws = random.random(), np.random.rand(), torch.rand(()), self.rng.random()
            return np.array([i, *draws])

    class Broken(Scans):
        def __getitem__(self, i):
            raise ValueError("can't read /data/Jane_Roe/ct.nii.gz")

    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    print(sys.stdin.read(), sys.argv[1:], sys.getswitchinterval())
    for workers in (0, 2, 2, 2):
        for batch in DataLoader(Scans(), 2, shuffle=True, num_workers=workers):
            print(hashlib.sha1(batch.numpy().tobytes()).hexdigest())
    print(random.random(), np.random.rand(), torch.rand(()).item(), sys.getswitchinterval())
    list(DataLoader(Broken(), num_workers=1))
"""
WAITING = """
    import signal, sys, time
    from repro.probe import watched

    got = []
    if sys.argv[1] == "handles":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: got.append(number))
    for index, _ in enumerate(watched(range(4000))):
        time.sleep(0.01)
        if index == 100:
            print("running", flush=True)
        if got:
            break
    time.sleep(1.5)  # Long enough for a second signal, were one passed on.
    print(got)
"""


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """A script that trains and then fails, run plainly and watched."""
    folder = tmp_path_factory.mktemp("Roe_study")
    command = [sys.executable, write(folder, TRAINING, "train_on_roe.py"), "--out", "Jane"]
    watching = start_watch(folder, *command, stdin=subprocess.PIPE)
    plain = subprocess.run(command, input="typed", capture_output=True, text=True)
    return plain, *watching.communicate("typed"), watching.returncode, run_folder(folder)


def test_output_random_numbers_traceback_and_exit_code_are_unchanged(crashed):
    plain, output, errors, code, _ = crashed
    assert output == plain.stdout and len(output.splitlines()) == 26
    assert "Jane_Roe" in plain.stderr and plain.stderr in errors
    assert code == plain.returncode == 1


def test_a_crash_leaves_a_report_with_its_last_seconds(crashed):
    *_, errors, _, folder = crashed
    result, report = load_result(folder), (folder / "report.md").read_text()
    assert (result.status, result.failure.kind) == ("failed", "ValueError")
    assert "duplicate-augmentation" in [finding.cause for finding in result.findings]
    assert "Verdict: " in errors and "duplicate-augmentation" in errors
    assert "DataLoader of Scans" in report and "The last seconds" in report
    assert (folder / "curves.png").exists() and (folder / "report.html").exists()


def test_the_folder_is_safe_to_post(crashed):
    for file in crashed[-1].iterdir():
        if file.suffix != ".png":
            text = file.read_text().partition("base64")[0]
            for secret in (
                "Jane",
                "Roe_",
                "on_roe",
                "ct.nii",
                sys.executable,
                str(Path.home()) + "/",
            ):
                assert secret not in text, file.name


def test_no_loader_is_not_called_healthy(tmp_path, capfd):
    before = signal.getsignal(signal.SIGTERM)
    code = main(["watch", "--out", str(tmp_path / "out"), "--", "sh", "-c", "echo hi; exit 3"])
    signal.signal(signal.SIGTERM, before)
    assert (code, capfd.readouterr().out) == (3, "hi\n")
    verdict = load_result(run_folder(tmp_path)).summary["Verdict"]
    assert "No loader was seen" in verdict and "No Python process" in verdict


@pytest.mark.parametrize("command", [[], ["--", "no-such-program"]])
def test_a_bad_command_is_refused_and_leaves_no_folder(tmp_path, command):
    done = subprocess.run([*REPRO, "watch", "--out", tmp_path, *command], capture_output=True)
    assert done.returncode == 2 and b"repro watch -- python train.py" in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_environments_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    write(tmp_path, "import builtins; builtins.MARK = 7", "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    source = "import sys; sys.exit(MARK if 'repro.probe' in sys.modules else 1)"
    assert follow([sys.executable, "-c", source]).exit_code == 7


def test_a_failing_probe_does_not_fail_the_script(tmp_path):
    source = """
        import os, shutil
        from repro.probe import watched

        class Odd:
            shape = property(lambda self: 1 / 0)

        shutil.rmtree(os.environ["REPRO_PROBE"])
        assert len(list(watched([Odd()] * 3))) == 3
    """
    assert trial_of(tmp_path, source).exit_code == 0


def test_a_crash_for_want_of_descriptors_is_still_told(tmp_path):
    source = """
        import os, resource
        from repro.probe import watched

        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        kept = [os.dup(1) for _ in watched(range(100))]
    """
    trial = trial_of(tmp_path, source, outcome="failed")
    assert (trial.failure.kind, trial.failure.about) == ("OSError", "open files")
    assert trial.processes[0].open_files_limit == 40


def other_pythons():
    found = Path.home().glob(".pyenv/versions/3.*/bin/python")
    return [python for python in found if int(python.parts[-3].split(".")[1]) >= 9] or list(
        filter(None, map(shutil.which, ("python3.9", "python3.10", "python3.13")))
    )


@pytest.mark.slow
@pytest.mark.parametrize("python", other_pythons(), ids=str)
def test_another_python_without_repro_is_watched(tmp_path, python):
    source = """
        import random, sys, time
        fetches, probe = sys.modules["repro.probe.fetches"], sys.modules["repro.probe"]

        class Scans:
            rng = random.Random(0)
            def read_scan(self):
                time.sleep(0.02 + self.rng.random() / 100)

        scans = Scans()
        maker = fetches.Maker(scans)
        list(probe.watched(maker.fetch(scans.read_scan) for _ in range(20)))
    """
    loader = follow([str(python), write(tmp_path, source)]).loader
    assert loader.total.batches == 20
    assert (loader.profile[0].path, loader.profile[0].kind) == (["Scans.read_scan"], "read")
    assert [draws.generator for draws in loader.draws] == ["Scans.rng"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT), (os.kill, signal.SIGUSR1)],
)
def test_a_signal_reaches_the_script_once(tmp_path, send, number):
    watching = start_watch(tmp_path, sys.executable, write(tmp_path, WAITING), "handles")
    watching.stdout.readline()
    send(watching.pid, number)
    assert watching.communicate()[0] == f"[{int(number)}]\n"
    assert watching.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_a_report_is_drawn_during_the_run_and_after_a_signal(tmp_path, send, number):
    watching = start_watch(tmp_path, sys.executable, write(tmp_path, WAITING), "dies")
    watching.stdout.readline()
    folder = run_folder(tmp_path)
    subprocess.run([*REPRO, "report", folder], check=True, capture_output=True)
    assert "still running" in (folder / "report.md").read_text()
    so_far = load_result(folder).trials[0].loader.total.batches
    send(watching.pid, number)
    watching.communicate()
    assert watching.returncode == -number
    result = load_result(folder)
    assert (result.status, result.failure.signal) == ("interrupted", number.name)
    assert result.trials[0].loader.total.batches > so_far >= 75
    assert "worker-killed" not in [finding.cause for finding in result.findings]
    assert f"Stopped by {number.name}" in (folder / "report.md").read_text()


@pytest.mark.slow
def test_watching_imports_nothing_beyond_the_base_install(tmp_path):
    code = (
        "import sys; from repro.cli import main; main(['watch', '--', 'true']); "
        "print({'torch', 'pandas', 'papermill', 'nbformat', 'IPython', 'numba'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"set()\n" and b"No loader was seen" in done.stderr
