"""Run one notebook through papermill, into a new run folder.

papermill's own output is not trusted: it holds the parameters' paths, and looks successful after a
dead kernel. It goes to a private temporary folder, and a run is complete only if papermill raised
nothing and the notebook's last step wrote its verdict.
"""

import contextlib
import errno
import json
import logging
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from repro.errors import InputError
from repro.inputs.scratch import Scratch
from repro.measure.environment import environment
from repro.measure.hangs import no_room
from repro.probe.facts import LIBRARIES
from repro.records import Failure, Result, load_result
from repro.remedies.extras import missing
from repro.report.executed import safe_notebook
from repro.report.folder import new_folder, now, save_result, write_run, write_whole
from repro.report.privacy import Scrubber
from repro.runner import parameters
from repro.runner.cases import Notebook

# How the runner tells the notebook's `Investigation` where it is and where to write.
NOTEBOOK_VARIABLE, RUN_VARIABLE = "REPRO_NOTEBOOK", "REPRO_RUN"
_CROWDED = (
    "Another run was going on this machine at the same time, so the timings may be disturbed."
)

# Called with the cells done, the cells in all, and the current section's heading.
Progress = Callable[[int, int, str], object]


@dataclass(frozen=True)
class Run:
    folder: Path
    result: Result
    # Why it is not complete, for the terminal: it may name a patient.
    error: str = ""


def check_inputs(notebook: Notebook, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the parameters, the files that they name and the install, without starting a kernel."""
    values = parameters.check(notebook.parameters, given)
    for module in ("papermill", "ipykernel"):
        if not find_spec(module):
            raise InputError(missing(module, "notebooks"))
    if values.get("images") or values.get("labels"):
        from repro.inputs.volumes import find_volumes

        find_volumes(values.get("images", ""), values.get("labels", ""))
    if values.get("slides"):
        from repro.inputs.slides import find_slides

        find_slides(values["slides"])
    return values


def _execute(
    notebook: Notebook,
    values: Mapping[str, Any],
    scratch: Path,
    env: Mapping[str, str],
    progress: Progress,
) -> None:
    import papermill
    from jupyter_client.manager import AsyncKernelManager

    class OwnKernel(AsyncKernelManager):
        """This interpreter, whatever else is called `python3`, on a private socket."""

        def __init__(self, **options: Any) -> None:
            # A socket's path has about 100 bytes at most. The default is a port on loopback.
            if len(bytes(scratch)) < 90:
                options |= {"transport": "ipc", "ip": str(scratch / "kernel")}
            super().__init__(connection_file=str(scratch / "kernel.json"), **options)

        def format_kernel_cmd(self, extra_arguments: list[str] | None = None) -> list[str]:
            launch = [sys.executable, "-m", "ipykernel_launcher", "-f", self.connection_file]
            # Jupyter interrupts a kernel before each shutdown, which the kernel logs as an error.
            return [*launch, "--HistoryManager.enabled=False", "--log-level=CRITICAL"]

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            await super().start_kernel(**{**options, "env": {**os.environ, **env}})

    source = json.loads(notebook.path.read_bytes())["cells"]
    heading = "Starting"

    def on_cell_start(cell: Any, cell_index: int) -> None:
        nonlocal heading
        if cell.cell_type == "markdown" and cell.source.startswith("#"):
            heading = cell.source.partition("\n")[0].strip("# ")
        progress(cell_index, len(source) + 1, heading)

    # papermill reads braces in a path as format fields.
    shutil.copyfile(notebook.path, scratch / "in.ipynb")
    # Its check of the names misreads comments, and ours has been made.
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    papermill.execute_notebook(
        scratch / "in.ipynb",
        scratch / "out.ipynb",
        dict(values),
        kernel_name="python3",
        kernel_manager_class=OwnKernel,
        progress_bar=False,
        on_cell_start=on_cell_start,
        stderr_file=sys.stderr,
        start_timeout=300,
    )


def _explain(error: BaseException) -> tuple[str, str]:
    """The kind of failure, for the record, and its whole text, for the terminal."""
    kind = getattr(error, "ename", type(error).__name__)
    if kind == "DeadKernelError" or str(error).startswith("Kernel died"):
        return (
            "DeadKernelError",
            "the notebook's kernel died: it was killed, perhaps for memory, or crashed",
        )
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:  # papermill's own, not a cell's.
        return kind, no_room(Path(tempfile.gettempdir()))
    if kind in ("InputError", "OSError", "PermissionError"):
        return kind, getattr(error, "evalue", str(error))
    absent = re.match(r"No module named '(\w+)'", getattr(error, "evalue", ""))
    if absent and absent[1] in LIBRARIES:
        return kind, missing(absent[1], "notebooks")
    return kind, str(error) or kind


def _start_folder(notebook: Notebook, shown: dict[str, Any], out: Path, scrub: Scrubber) -> Path:
    folder = new_folder(out, notebook.case.name)
    blank = Result(case=notebook.case, started=now(), environment=environment(), parameters=shown)
    try:
        save_result(folder, blank, scrub)
    except OSError:
        folder.rmdir()
        raise
    return folder


def run_notebook(
    notebook: Notebook,
    given: Mapping[str, Any],
    out: Path,
    progress: Progress = lambda done, total, heading: None,
    env: Mapping[str, str] | None = None,
) -> Run:
    """Raises `InputError`, and leaves no folder, if the input is refused before any measuring.

    `env` is added to the kernel's environment. After Ctrl-C the run is written, and is returned
    with the status "interrupted".
    """
    values = check_inputs(notebook, given)

    scrub = Scrubber()
    scrub.hide(v for name, v in values.items() if notebook.parameters[name].is_private(v))
    scrub.hide(p.default for p in notebook.parameters.values() if p.is_private(p.default))
    scrub.hide([notebook.path.parent])
    shown = parameters.public(notebook.parameters, values)
    scratch = Scratch("repro-run-")
    with scratch:
        folder, start_s = _start_folder(notebook, shown, out, scrub), time.monotonic()
        env = {**(env or {}), NOTEBOOK_VARIABLE: str(notebook.path), RUN_VARIABLE: str(folder)}
        kind, error, crowded = "", "", False

        def on_cell(done: int, total: int, heading: str) -> None:
            nonlocal crowded
            if not crowded and (crowded := scratch.others_in_use() > 0):
                print(f"repro: {_CROWDED}", file=sys.stderr)
            progress(done, total, heading)

        try:
            _execute(notebook, values, scratch.path, env, on_cell)
        except (Exception, KeyboardInterrupt) as raised:
            kind, error = _explain(raised)
        result = load_result(folder)
        if kind == "InputError" and not result.trials:
            shutil.rmtree(folder)
            raise InputError(error)
        if not kind and not result.summary:
            kind, error = "ended early", "the notebook ended without calling `case.finish(...)`"
        if kind != "KeyboardInterrupt":
            result.status = "failed" if kind else "complete"
            result.failure = Failure(kind=kind) if kind else None
        result.limits += [_CROWDED] * crowded
        result.duration_s = time.monotonic() - start_s
        # A failed run's notebook may be missing or cut short, and its reports are still wanted.
        with contextlib.suppress(*((FileNotFoundError, ValueError) if kind else ())):
            executed = json.loads((scratch.path / "out.ipynb").read_bytes())
            safe = safe_notebook(executed, shown, scrub, result.synthetic)
            write_whole(folder / "notebook.ipynb", safe)
    return Run(folder, write_run(folder, result), error)
