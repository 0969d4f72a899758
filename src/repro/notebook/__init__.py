"""All that a case's notebook imports from repro, apart from remedies, inputs and estimates."""

from repro.analysis import charts, drift, metrics, units
from repro.analysis.change import change, exceeds, opposite
from repro.analysis.tables import comparison_table, table, typical
from repro.measure.pipeline import Pipeline, note
from repro.measure.steps import Busy, Sleep, UNet
from repro.notebook.investigation import Investigation
from repro.probe import stage, watched
from repro.records import Panel, Series

__all__ = [
    "Busy",
    "Investigation",
    "Panel",
    "Pipeline",
    "Series",
    "Sleep",
    "UNet",
    "change",
    "charts",
    "comparison_table",
    "drift",
    "exceeds",
    "metrics",
    "note",
    "opposite",
    "stage",
    "table",
    "typical",
    "units",
    "watched",
]
