import signal

import pytest

from tests.sweeps.support import write_notebook, write_wheel


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """The working folder, with `tiny.ipynb` in it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "300")
    write_notebook(tmp_path / "tiny.ipynb")
    handler = signal.getsignal(signal.SIGTERM)
    yield tmp_path
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def wheels(here, monkeypatch):
    """pip finds three releases of `tiny-library`, and asks no index."""
    folder = here / "wheels"
    folder.mkdir()
    write_wheel(folder, "1.0", "")
    needs = ["torch==1.9.1", "psutil==0.1", "absent-library", "old-library<2"]
    write_wheel(folder, "2.0", "from old_module import batches", needs)
    write_wheel(folder, "1.0", "batches = range", name="old")
    write_wheel(folder, "2.0", "", name="old")
    write_wheel(folder, "3.0", "batches = range")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", folder.as_uri())
    monkeypatch.setenv("REPRO_DATA", str(here / "data"))
    return folder
