"""A pristine process with the libraries imported, from which each trial is forked.

Each end watches the other: when the notebook's kernel dies, the template ends the running trial,
and when the template dies, the trial ends itself.
"""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from repro import probe
from repro.measure import pipeline
from repro.measure.memory import named_segments
from repro.measure.tree import Tree
from repro.probe.facts import LIBRARIES

_OUTPUT_BYTES = 3000


class Template:
    """The notebook's end. `env` is added to this process's environment."""

    def __init__(self, env: dict[str, str]) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
            env=probe.environment() | {"MPLBACKEND": "agg"} | env,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        theirs.close()
        self._imported: list[str] = []
        self._output_start = 0
        self.preload()

    def preload(self) -> None:
        """Have it import, in the background, the libraries that this process has."""
        wanted = [name for name in list(sys.modules) if _is_preloaded(name)]
        if wanted != self._imported:
            self._connection.send(("import", wanted, sys.path))
            self._imported = wanted

    def wait(self) -> None:
        """Wait for its imports, which would disturb another template's trial."""
        self._ask("ready")

    def fork(self, packed: bytes, seed: int, folder: Path) -> int:
        """Start a trial and return its pid. It waits for `go()`."""
        pid = self._ask("fork", packed, seed, str(folder), Path.cwd())
        self._output_start = os.fstat(self._log.fileno()).st_size
        return pid

    def output(self) -> str:
        """The end of what was printed since the last trial began. It may name a patient."""
        start = max(self._output_start, os.fstat(self._log.fileno()).st_size - _OUTPUT_BYTES)
        return os.pread(self._log.fileno(), _OUTPUT_BYTES, start).decode(errors="replace")

    def _ask(self, *request: object) -> int:
        try:
            self.preload()
            self._connection.send(request)
            return int(self._connection.recv())
        except (EOFError, OSError) as error:
            message = f"the process that starts the trials has died\n{self.output()}"
            raise RuntimeError(message) from error

    def go(self) -> None:
        self._connection.send("go")

    def end_trial(self) -> int | None:
        """Kill what is left of the trial, and return its exit code if the template still lives."""
        try:
            self._connection.send("end")
            return int(self._connection.recv())
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        self.process.kill()
        self.process.wait()
        self._log.close()


def _is_preloaded(name: str) -> bool:
    return name.partition(".")[0] in LIBRARIES or name.startswith("repro.remedies")


def serve(descriptor: int) -> NoReturn:
    """The template's end."""
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        while True:
            kind, *fields = connection.recv()
            if kind == "import":
                _import(*fields)
            elif kind == "ready":
                connection.send(0)
            else:
                _run_trial(connection, *fields)
    os._exit(0)


def _import(names: list[str], path: list[str]) -> None:
    sys.path += [entry for entry in path if entry not in sys.path]
    for name in names:
        # Some entries of sys.modules are aliases that can't be imported by name.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(name)
    # Or each trial would inherit a full collection that is nearly due, and stall in the same epoch.
    gc.collect()


def _run_trial(connection: Connection, packed: bytes, seed: int, folder: str, cwd: Path) -> None:
    signals, line = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            connection.close()
            os.close(line)
            os.chdir(cwd)
            _be_trial(signals, packed, seed, folder)
        finally:
            os._exit(1)
    os.close(signals)
    orphaned = True
    try:
        connection.send(pid)
        while connection.recv() == "go":
            with contextlib.suppress(BrokenPipeError):
                os.write(line, b"g")
        orphaned = False
    finally:
        tree = Tree(pid)
        tree.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
        os.close(line)
        for segment in named_segments([pid, *tree.members]):
            segment.unlink(missing_ok=True)
        if orphaned:
            shutil.rmtree(folder, ignore_errors=True)
    connection.send(os.waitstatus_to_exitcode(status))


def _be_trial(signals: int, packed: bytes, seed: int, folder: str) -> None:
    os.setsid()
    # Whatever the trial leaves in its temporary folder goes with its events.
    os.environ[probe.FOLDER_VARIABLE] = os.environ["TMPDIR"] = tempfile.tempdir = folder
    with contextlib.suppress(OSError):
        # Should the kernel ever have to kill something, let it be this.
        Path("/proc/self/oom_score_adj").write_text("1000")
    if not os.read(signals, 1):
        return

    def end_with_template() -> None:
        os.read(signals, 1)
        os.killpg(0, signal.SIGKILL)

    guard = threading.Thread(target=end_with_template, daemon=True)
    guard.start()
    _loader = pipeline.run(packed, seed)
    guard.join()
