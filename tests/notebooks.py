"""Small notebooks for testing the runner. They import no torch, so they start quickly."""

import subprocess
import sys

import nbformat

PARAMETERS = """\
size: Literal["smoke", "quick", "reported"] = "smoke"
images: str = ""  # Files, where a=b
labels: str = ""
like: str = ""
flag: bool = True
counts: list[int] | None = None
repeats: int | None = None
"""
IMPORTS = """\
import os, signal, time
from typing import Literal
from repro.notebook import *
"""
MEASURE = 'runs = case.compare("Main", {"a": lambda: [1, 2]}, step=Sleep(0.01), main=True)'
FINISH = 'case.finish(symptom="s", cause="c", fix="f")'


def write_notebook(path, *cells):
    code = nbformat.v4.new_code_cell
    notebook = nbformat.v4.new_notebook(
        cells=[
            code(IMPORTS),
            code(PARAMETERS, metadata={"tags": ["parameters"]}),
            code(f'case = Investigation("{path.stem}", globals())'),
            *map(code, cells),
        ],
        metadata={"kernelspec": {"name": "python3", "display_name": "", "language": "python"}},
    )
    nbformat.write(notebook, path)
    return path


def start_repro(*words, **options):
    command = [sys.executable, "-m", "repro", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, **pipes, **options)


def repro(*words, **options):
    """The exit code and the output."""
    process = start_repro(*words, **options)
    output = process.communicate()[0]
    return process.returncode, output
