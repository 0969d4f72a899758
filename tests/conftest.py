import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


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
