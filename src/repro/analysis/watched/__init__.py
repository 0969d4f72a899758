"""The verdict, tables and figures of a watched command."""

from repro.analysis.watched.figures import figures
from repro.analysis.watched.tables import tables
from repro.analysis.watched.verdict import limits, summary

__all__ = ["figures", "limits", "summary", "tables"]
