import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# Hypothesis also draws from the constants in whichever of our modules are imported, so a test would
# get other examples alone than in the whole suite.
providers.is_local_module_file = lambda path: False


@pytest.fixture(scope="session")
def samples():
    """The folder of real public images, with `volumes/` and `slides/` in it."""
    folder = os.environ.get("REPRO_SAMPLES")
    if not folder:
        pytest.skip("set REPRO_SAMPLES to test on real images")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def data_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPRO_DATA", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def signals_reach_children():
    """A job in the background, or under nohup, ignores these, and its children would too."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
