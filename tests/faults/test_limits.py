"""Machines that are short of something. The disks are real file systems, in a private namespace."""

import os
import resource
import time

import pytest

from repro.measure import hangs
from repro.measure.pipeline import Pipeline
from repro.measure.trials import Bench
from repro.records import load_result
from tests.faults.support import only_result, outcomes, run_after, small_disk
from tests.notebooks import FINISH, MEASURE, repro, write_notebook

slow = pytest.mark.slow

FILL = """
def fill(folder):
    with open(f"{folder}/filler", "wb", buffering=0) as file:
        file.write(bytes(2**23))
    return [1, 2]
"""
VOLUME = "from repro.inputs.synthetic_volumes import ct_pair; ct_pair((64, 64, 64), suffix='.nii')"
SHARING = """
import torch

def loader(count, **options):
    return torch.utils.data.DataLoader([torch.ones(count)] * 4, num_workers=1, **options)

case.compare("Main", {
    "collated": lambda: loader(2**22),
    "sent as it is": lambda: loader(2**22, batch_size=None),
    "small": lambda: loader(9),
})
"""
LEAK = """
def leak():
    held = []
    while True:
        held.append(open(os.devnull))
        yield 1
case.compare("Main", {"leak": leak, "tidy": list})
"""
GROW = """
def grow():
    held = []
    for _ in range(200):
        held.append(b"x" * 2**23)
        yield time.sleep(0.02) or 1
case.compare("Main", {"grow": grow, "flat": list})
"""


@slow
def test_a_results_disk_that_fills_keeps_what_was_measured(here):
    write_notebook(here / "case.ipynb", FILL, MEASURE, "fill('out')", MEASURE, FINISH)
    code, output = run_after(small_disk("out", "1m"), "--out", "out", then="cp -r out/case-* kept")
    assert code == 1 and "Traceback" not in output
    assert f"No space left on device: '{here}/out/case-" in output
    assert [file.name for file in (here / "kept").iterdir()] == ["result.json"]
    result = load_result(here / "kept")
    assert (result.status, outcomes(result)) == ("interrupted", {"a": "finished"})


def test_a_results_disk_that_is_full_already_leaves_no_folder(here):
    write_notebook(here / "case.ipynb", MEASURE, FINISH)
    full = f"{small_disk('out', '4k')} && echo x > out/filler"
    code, output = run_after(full, "--out", "out", then="ls out > listing")
    assert code == 1 and "No space left on device" in output
    assert (here / "listing").read_text() == "filler\n"


@slow
def test_a_full_data_disk_names_the_way_out_and_leaves_no_half_file(here, monkeypatch):
    monkeypatch.setenv("REPRO_DATA", "data")
    write_notebook(here / "case.ipynb", VOLUME, FINISH)
    code, output = run_after(small_disk("data", "64k"), then="find data -size +0 -type f > listing")
    assert code == 2 and "Set REPRO_DATA" in output and "Traceback" not in output
    assert not (here / "listing").read_text() and not list(here.glob("results/*"))


@slow
def test_a_temporary_folder_that_fills_does_not_hang_or_pass_for_a_measurement(here, temporary):
    filling = f"case.compare('Filling', {{'b': lambda: fill({str(temporary)!r})}})"
    write_notebook(here / "case.ipynb", FILL, MEASURE, filling, FINISH)
    code, output = run_after(small_disk(temporary, "4m"))
    assert code == 1 and "Set TMPDIR" in output, output
    assert (only_result().status, outcomes(only_result())["a"]) == ("failed", "finished")
    assert outcomes(only_result()).get("b") != "finished"


@slow
def test_a_read_only_working_folder_names_each_way_out(here, temporary, monkeypatch):
    monkeypatch.delenv("REPRO_DATA")
    write_notebook(here / "case.ipynb", VOLUME, MEASURE, FINISH)
    read_only = f"mount --bind -o ro {here} {here} && cd {here}"
    code, output = run_after(read_only)
    assert code == 2 and "Read-only file system. Choose another with --out" in output
    code, output = run_after(read_only, "--out", temporary / "out")
    assert code == 2 and "Read-only file system. Set REPRO_DATA" in output
    monkeypatch.setenv("REPRO_DATA", str(temporary / "data"))
    code, output = run_after(read_only, "--out", temporary / "out")
    assert code == 0, output


@slow
def test_a_small_dev_shm_fails_only_the_variants_that_need_more(here):
    write_notebook(here / "case.ipynb", SHARING, FINISH)
    code, output = run_after(small_disk("/dev/shm", "8m"), then="ls /dev/shm > listing")
    result = only_result()
    assert outcomes(result) == {
        "collated": "failed",
        "sent as it is": "failed",
        "small": "finished",
    }
    assert code == 0 and output.count("/dev/shm holds 8 MiB") == 2
    assert result.environment.dev_shm_bytes == 8 << 20
    assert not (here / "listing").read_text()


@slow
def test_a_pipeline_that_uses_up_a_low_open_file_limit_is_recorded(here):
    write_notebook(here / "case.ipynb", LEAK, FINISH)
    code, output = repro(
        "run", "case.ipynb", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))
    )
    result = only_result()
    assert code == 0 and "the limit here is 99. Raise it with `ulimit -n`" in output
    assert outcomes(result) == {"leak": "failed", "tidy": "finished"}
    assert (result.trials[0].failure.kind, result.environment.open_files_limit) == ("OSError", 99)


@slow
def test_a_containers_memory_limit_becomes_the_cap(here):
    """The control group's files are stand-ins: no kernel enforces this limit."""
    write_notebook(here / "case.ipynb", GROW, FINISH)
    files = f"cd /sys/fs/cgroup && echo {2**29} > memory.max && echo {2**27} > memory.current"
    code, output = run_after(f"{small_disk('/sys/fs/cgroup', '1m')} && ({files})")
    result = only_result()
    assert code == 0, output
    assert outcomes(result) == {"grow": "memory cap", "flat": "finished"}
    assert result.environment.container_memory_bytes == 2**29
    assert 2**28 < result.trials[0].peak.unreclaimable_bytes < 2**29


def test_a_trial_that_does_nothing_is_stopped_and_a_slow_one_is_not(monkeypatch):
    def batches(count, wait_s):
        return Pipeline(lambda: (time.sleep(wait_s) or 1 for _ in range(count)))

    monkeypatch.setattr(hangs, "LONGEST_IDLE_S", 1.5)
    with Bench() as bench:
        steady, stuck = bench.measure(batches(40, 0.05)), bench.measure(batches(1, 300))
    assert (steady.outcome, stuck.outcome, stuck.failure.kind) == ("finished", "failed", "hang")


@slow
def test_a_temporary_folder_with_a_long_name(here, temporary):
    """A socket's path has at most 107 bytes, and a cluster's TMPDIR can be longer."""
    (long := temporary / ("job" * 40)).mkdir()
    write_notebook(here / "case.ipynb", MEASURE, FINISH)
    code, output = repro("run", "case.ipynb", env=os.environ | {"TMPDIR": str(long)})
    assert code == 0, output
