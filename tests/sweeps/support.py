"""A notebook without torch, a tiny library in several releases, and results made by hand."""

import json
import subprocess
import sys
import time
import zipfile

from repro.records import (
    Case,
    Comparison,
    Environment,
    Epoch,
    Loader,
    Memory,
    Result,
    Trial,
    Variant,
)

PARAMETERS = """\
size: Literal["smoke", "quick", "reported"] = "quick"
count: int | None = None
workers: list[int] = [0]
fault: Literal["none", "raise", "hang"] = "none"
source: str = ""
repeats: int | None = None
"""
BODY = """\
case = Investigation("tiny", globals())
n = case.value("count", 2, 2, 2)
case.synthetic("numbers")
with open("started.log", "a") as log:
    print(n, fault, file=log)
if fault == "raise":
    raise KeyError(source)
while fault == "hang" and not os.path.exists("go"):
    time.sleep(0.05)

def plain():
    note(job=os.environ.get("SLURM_JOB_ID"))
    return range(n)

def with_library():
    import tiny_module
    return tiny_module.batches(n)

case.compare(f"{n} batches", {"plain": plain, "library": with_library}, main=True, repeats=1)
case.claim("It is long.", "reproduced" if n > 2 else "not reproduced", f"{n} batches.")
case.finish(symptom="a", cause="b", fix="c")
"""
IMPORTS = """\
import os, time
from typing import Literal
from repro.notebook import Investigation, note
"""


def write_notebook(path):
    cells = [
        {
            "cell_type": "code",
            "id": f"cell-{index}",
            "execution_count": None,
            "outputs": [],
            "source": source,
            "metadata": {"tags": ["parameters"] * (source is PARAMETERS)},
        }
        for index, source in enumerate((IMPORTS, PARAMETERS, BODY))
    ]
    metadata = {
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
        "repro": {"title": "Is it tiny?"},
    }
    notebook = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    path.write_text(json.dumps(notebook))


def write_wheel(folder, version, source, requires=(), name="tiny"):
    """A release of the distribution `tiny-library`, whose module is `tiny_module`."""
    stem = f"{name}_library-{version}"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{name}_module.py": source,
        f"{stem}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}-library\nVersion: {version}\n{needs}"
        ),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in (*files, record))
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)


def start(*arguments):
    command = [sys.executable, "-m", "repro", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)


def started(folder):
    """The `count` and `fault` of each run of the notebook, in order."""
    log = folder / "started.log"
    return log.read_text().splitlines() if log.exists() else []


def variant(epoch_s, name="loader", pss_mib=100, repeats=3, outcome="finished", samples=4):
    trials = [
        Trial(
            outcome=outcome,
            setup_s=epoch_s / 1000,
            loaders=[
                Loader(
                    pid=1,
                    number=0,
                    epochs=[Epoch(start_s=0, batches=4, samples=samples, wait_s=epoch_s * jitter)],
                )
            ],
            memory=[
                Memory(
                    t_s=0,
                    private_bytes=pss_mib << 20,
                    shared_bytes=0,
                    file_bytes=0,
                    in_flight_bytes=0,
                )
            ],
        )
        for jitter in (1, 0.99, 1.01)[:repeats]
    ]
    return Variant(name=name, trials=trials)


def result(*variants, title="Loading", cpu="Xeon", versions=None, **fields):
    here = Environment(
        system="Linux", python="3.11", cpu=cpu, cores=2, memory_bytes=2**34, versions=versions or {}
    )
    return Result(
        **{"status": "complete", "case": Case(name="case", title="Why?"), **fields},
        started="2027-01-01 00:00 UTC",
        environment=here,
        comparisons=[Comparison(title=title, variants=list(variants))],
    )


def rows(found, title):
    (table,) = (table for table in found.tables if table.title == title)
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]
