import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.faults.support import MARK, survivors


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """The working folder. After each test, nothing that it started may still be running."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setenv(MARK, uuid.uuid4().hex)
    yield tmp_path
    left = survivors()
    for process in left:
        process.kill()
    assert not left


@pytest.fixture(autouse=True)
def temporary(monkeypatch):
    """The runs' own TMPDIR. pytest's folders have too long a path for a socket."""
    folder = Path(tempfile.mkdtemp())
    monkeypatch.setitem(os.environ, "TMPDIR", str(folder))
    yield folder
    shutil.rmtree(folder)
