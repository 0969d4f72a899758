"""Naming the cause.

Each script in `benchmarks/scoreboard/` runs unmodified under `repro watch`. A pass takes about 8
minutes, and there are three in a row unless the variable `PASSES` says otherwise.
A faulty script has one planted cause, and its twin is the same script with the fix. A false alarm
is any finding for a twin or a healthy script. In most scripts a sleep stands in for the GPU step.
The rules were developed on these scripts, so expect less on others. `memory-pressure` and
`pinned-growth` need a starved machine or a GPU, and are tested only on constructed records.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Row
from repro.analysis import metrics
from repro.analysis.diagnosis import diagnose
from repro.records import Finding, Result, load_result

SCRIPTS = Path(__file__).with_name("scoreboard")
PASSES, TOLERANCE = int(os.environ.get("PASSES", "3")), 0.15


@dataclass(frozen=True)
class Script:
    """`culprit` must be in the top finding's. With `predicts`, the twin is the predicted fix."""

    name: str
    cause: str = ""
    culprit: str = ""
    predicts: bool = False

    @property
    def runs(self) -> list[str]:
        return [self.name, f"{self.name}.fixed"] if self.cause else [self.name]


BOARD = (
    Script("xray_denoise", "slow-transform", "Despeckle", predicts=True),
    Script("brain_bias_field", "slow-transform", "RandomBiasField", predicts=True),
    Script("compressed_cases", "slow-read", predicts=True),
    Script("monai_nifti", "slow-read", "LoadImage", predicts=True),
    Script("patches_from_npy", "wasted-work", "load", predicts=True),
    Script("monai_cached_crops", "wasted-work", "copy", predicts=True),
    Script("lightning_default_workers", "too-few-workers", predicts=True),
    Script("streamed_records", "too-few-workers", predicts=True),
    Script("index_per_worker", "worker-startup", predicts=True),
    Script("spawned_workers", "worker-startup", predicts=True),
    Script("whole_volumes", "batch-transfer"),
    Script("augmenter_arrays", "batch-transfer"),
    Script("torchio_queue", "queue-refill", "Queue"),
    Script("uneven_meshes", "straggler", "17, 71, 118", predicts=True),
    Script("blas_in_workers", "thread-oversubscription", "OpenBLAS"),
    Script("annotation_list", "copy-on-write", "Boxes"),
    Script("debug_history", "memory-leak", "worker"),
    Script("kept_predictions", "memory-leak", "trainer"),
    Script("kept_batches", "shared-memory-limit"),
    Script("unclosed_files", "descriptor-leak", "worker"),
    Script("crashing_decoder", "worker-killed", "worker"),
    Script("own_generator", "duplicate-augmentation", "rng"),
    Script("constant_worker_seed", "duplicate-augmentation", "numpy.random"),
    Script("lock_at_fork", "hang"),
    Script("model_bound"),
    Script("shared_cache"),
    Script("warming_cache"),
    Script("seeded_validation"),
    Script("noisy_machine"),
)


def watched(run: str, folder: Path) -> Result:
    """One script's result, measured now unless `folder` already holds it."""
    out = folder / run
    if not any(out.glob("*/result.json")):
        name, _, flag = run.partition(".")
        script = [sys.executable, str(SCRIPTS / f"{name}.py"), *[f"--{flag}"] * bool(flag)]
        watch = [sys.executable, "-m", "repro", "watch", "--out", str(out), "--"]
        subprocess.run([*watch, *script], capture_output=True, timeout=300)
    return load_result(max(out.glob("*/result.json")))


def findings(result: Result) -> list[Finding]:
    """Judged again, so that a changed rule can be tried on a saved pass."""
    (trial,) = result.trials
    if not any(loader.epochs for loader in trial.loaders):
        raise RuntimeError(f"no batch was seen in a scoreboard script: {trial.failure}")
    return diagnose(trial, result.environment)


def score(folder: Path, scripts: tuple[Script, ...], label: str) -> Iterator[Row]:
    wrong, alarms, errors = [], [], {}
    faulty = [script for script in scripts if script.cause]
    for script in scripts:
        results = [watched(run, folder) for run in script.runs]
        if raised := findings(results[-1]):
            alarms.append(f"{script.runs[-1]}: {raised[0].cause}")
        if not script.cause:
            continue
        top = next(iter(findings(results[0])), Finding(cause="nothing", evidence="", advice=""))
        if top.cause != script.cause or script.culprit not in top.culprit:
            wrong.append(f"{script.name}: {top.cause} {top.culprit}".strip())
        if script.predicts:
            predicted_s = top.predicted_epoch_s or float("inf")
            errors[script.name] = predicted_s / metrics.EPOCH(results[1].trials[0]) - 1
    right = len(faulty) - len(wrong)
    result = "; ".join([f"{right} of {len(faulty)}", *wrong])
    yield Row(f"{label}: right top cause", "", "", result, "95%", right >= 0.95 * len(faulty))
    result = "; ".join([f"{len(alarms)} in {len(scripts)}", *alarms])
    yield Row(f"{label}: false alarms", "", "", result, "none", not alarms)
    if errors:
        off = [f"{name} {error:+.0%}" for name, error in errors.items() if abs(error) > TOLERANCE]
        typical = statistics.median(map(abs, errors.values()))
        result = f"{len(errors) - len(off)} of {len(errors)}, median error {typical:.0%}"
        work = f"{label}: predicted epochs within {TOLERANCE:.0%}"
        yield Row(work, "", "", "; ".join([result, *off]), "all", not off)


def run() -> Iterator[Row]:
    for number in range(1, PASSES + 1):
        with tempfile.TemporaryDirectory() as folder:
            yield from score(Path(folder), BOARD, f"Pass {number}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="One pass, kept in FOLDER and resumed from it.")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", metavar="SCRIPT")
    options = parser.parse_args()
    if unknown := set(options.names) - {script.name for script in BOARD}:
        parser.error(f"no script {', '.join(unknown)} in {SCRIPTS}")
    chosen = tuple(one for one in BOARD if one.name in options.names) or BOARD
    for row in score(options.folder, chosen, "This pass"):
        print(f"{row.work}: {row.result}")
