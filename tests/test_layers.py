"""Imports follow the one-way flow: probe, measure, records, analysis, report."""

import ast
import sys
from pathlib import Path

import pytest

from repro.analysis.diagnosis import costs
from repro.probe import patches

SOURCE = Path(__file__).parent.parent / "src" / "repro"
MAY_IMPORT = {
    "remedies": set(),
    "records": {"errors"},
    "measure": {"errors", "probe", "records"},
    "analysis": {"errors", "records"},
    "report": {"errors", "records", "analysis"},
}


def imports(layer):
    for file in (SOURCE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_is_before_it(layer):
    ours = {name.split(".")[1] for name in imports(layer) if name.startswith("repro.")}
    assert ours <= MAY_IMPORT[layer] | {layer}


def test_the_analysis_knows_the_probes_stages_by_their_names():
    for name in ("SEND", "RECEIVE", "COLLATE"):
        assert getattr(costs, name) == getattr(patches, name)


def test_the_probe_needs_only_the_standard_library_of_python_3_9():
    assert {name.partition(".")[0] for name in imports("probe")} <= sys.stdlib_module_names
    for file in (SOURCE / "probe").rglob("*.py"):
        ast.parse(file.read_text(), feature_version=(3, 9))
