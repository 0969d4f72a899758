"""The typed, versioned contents of `result.json`. Imports nothing else of ours but the error."""

from repro.records.base import Record, Text
from repro.records.exhibits import Figure, Panel, Series, Table
from repro.records.result import (
    FORMAT,
    Case,
    Claim,
    Comparison,
    Environment,
    Finding,
    Result,
    Variant,
    Verdict,
    load_result,
)
from repro.records.trial import (
    Batch,
    Epoch,
    Failure,
    Fetch,
    Loader,
    Memory,
    Outcome,
    Process,
    Sample,
    Stage,
    Trial,
)

__all__ = [
    "FORMAT",
    "Batch",
    "Case",
    "Claim",
    "Comparison",
    "Environment",
    "Epoch",
    "Failure",
    "Fetch",
    "Figure",
    "Finding",
    "Loader",
    "Memory",
    "Outcome",
    "Panel",
    "Process",
    "Record",
    "Result",
    "Sample",
    "Series",
    "Stage",
    "Table",
    "Text",
    "Trial",
    "Variant",
    "Verdict",
    "load_result",
]
