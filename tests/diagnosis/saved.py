"""Records of the scoreboard's scripts. Renew them with `python -m tests.diagnosis.saved FOLDER`."""

import gzip
import sys
from pathlib import Path

import pytest

from benchmarks.bench_diagnosis import BOARD, watched
from repro.records import Result

RECORDS = Path(__file__).with_name("records")


def load(run):
    path = RECORDS / f"{run}.json.gz"
    if not path.exists():
        pytest.skip(f"no record of {run} has been saved yet")
    return Result.model_validate_json(gzip.decompress(path.read_bytes()))


if __name__ == "__main__":
    RECORDS.mkdir(exist_ok=True)
    for run in (run for script in BOARD for run in script.runs):
        result = watched(run, Path(sys.argv[1]))
        text = result.model_dump_json(
            include={"case", "started", "environment", "comparisons"}, exclude_defaults=True
        )
        (RECORDS / f"{run}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
