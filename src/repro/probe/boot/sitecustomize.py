"""Attach the probe as Python starts, then run the `sitecustomize` that this one hides."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def _attach() -> None:
    # Under its usual name, so that a process which also imports repro has one probe, not two.
    spec = importlib.util.spec_from_file_location("repro.probe", _HERE.parent / "__init__.py")
    assert spec and spec.loader
    probe = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # `from . import` looks for the top package, which this environment may lack.
    stand_in = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("repro", None))
    sys.modules.setdefault("repro", stand_in)
    try:
        spec.loader.exec_module(probe)
    finally:
        if sys.modules["repro"] is stand_in:
            del sys.modules["repro"]
    probe.install()
    probe.follow_process()


def _run_hidden() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


with contextlib.suppress(Exception):
    _attach()
_run_hidden()
