"""Start `repro run` on a machine with a fault, and find what it leaves behind."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from repro.records import load_result

# Every process that a test starts inherits this variable, whoever ends up as its parent.
MARK = "REPRO_TEST_MARK"


def _marked():
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK) == os.environ[MARK]:
                yield process


def survivors(patience_s=20):
    deadline_s = time.monotonic() + patience_s
    while (left := list(_marked())) and time.monotonic() < deadline_s:
        time.sleep(0.1)
    return left


def only_result():
    [folder] = Path("results").iterdir()
    return load_result(folder)


def outcomes(result):
    return {
        variant.name: variant.trials[-1].outcome
        for comparison in result.comparisons
        for variant in comparison.variants
        if variant.trials
    }


def run_after(setup, *words, then="true"):
    """`repro run case.ipynb` between two shell commands, whose mounts nobody else sees."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    try:
        subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", "/mnt"], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs Linux's user and mount namespaces")
    script = f'{setup} || exit 99; "$@"; code=$?; {then}; exit $code'
    command = [sys.executable, "-m", "repro", "run", "case.ipynb", *map(str, words)]
    done = subprocess.run(
        [*unshare, "sh", "-c", script, "sh", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=240,
    )
    return done.returncode, done.stdout


def small_disk(folder, size):
    return f"mkdir -p {folder} && mount -t tmpfs -o size={size} none {folder}"
