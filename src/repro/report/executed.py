"""The executed notebook, made safe to post."""

import json
from collections.abc import Mapping
from typing import Any

from repro.report.folder import Scrub
from repro.report.privacy import private_cells

# Marks, in its metadata, an output that was drawn from the scrubbed record.
PUBLIC = {"repro": {"public": True}}
_LEFT_OUT = "An output was left out here: it could show the user's own data.\n"


def _outputs(outputs: list[dict[str, Any]], scrub: Scrub, synthetic: bool) -> list[dict[str, Any]]:
    kept = []
    for output in outputs:
        if output.get("metadata", {}).get("repro") == PUBLIC["repro"]:
            kept.append(output)
        elif output["output_type"] == "error":
            kept.append({**output, "evalue": "(message left out)", "traceback": [output["ename"]]})
        elif output.get("name") == "stderr":
            continue
        elif not synthetic:
            kept.append({"output_type": "stream", "name": "stdout", "text": _LEFT_OUT})
        elif "text" in output:
            kept.append({**output, "text": scrub("".join(output["text"]))})
        else:
            data = {
                kind: scrub("".join(value)) if kind.startswith("text/") else value
                for kind, value in output["data"].items()
            }
            kept.append({**output, "data": data})
    return kept


def safe_notebook(
    notebook: dict[str, Any], parameters: Mapping[str, object], scrub: Scrub, synthetic: bool
) -> str:
    """`parameters` replace those that papermill injected, and hold placeholders for paths."""
    cells = []
    for cell, private in zip(notebook["cells"], private_cells(notebook["cells"]), strict=True):
        tags = cell["metadata"].get("tags", [])
        if "papermill-error-cell-tag" in tags or private:
            continue
        source = "".join(cell["source"])
        if "injected-parameters" in tags:
            source = "\n".join(["# Parameters", *(f"{k} = {v!r}" for k, v in parameters.items())])
        clean = {**cell, "source": scrub(source), "metadata": {"tags": tags} if tags else {}}
        clean.pop("attachments", None)
        if "outputs" in cell:
            clean["outputs"] = _outputs(cell["outputs"], scrub, synthetic)
        cells.append(clean)
    kept = ("kernelspec", "language_info", "repro")
    metadata = {key: value for key, value in notebook["metadata"].items() if key in kept}
    return json.dumps({**notebook, "cells": cells, "metadata": metadata}, indent=1) + "\n"
