"""Scoreboard records. Renew them with `python -m tests.diagnosis.saved FOLDER [SCRIPT]...`."""

import gzip
import sys
from pathlib import Path

from benchmarks.bench_diagnosis import BOARD, watched
from repro.records import Result

RECORDS = Path(__file__).with_name("records")


def load(run):
    return Result.model_validate_json(gzip.decompress((RECORDS / f"{run}.json.gz").read_bytes()))


if __name__ == "__main__":
    RECORDS.mkdir(exist_ok=True)
    chosen = [script for script in BOARD if script.name in sys.argv[2:]] or BOARD
    for run in (run for script in chosen for run in script.runs):
        result = watched(run, Path(sys.argv[1]))
        text = result.model_dump_json(
            include={"case", "started", "environment", "comparisons"}, exclude_defaults=True
        )
        (RECORDS / f"{run}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
