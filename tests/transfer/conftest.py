import gc

import pytest

from .support import leftovers


@pytest.fixture
def left_behind():
    """Returns what has appeared since the test began. Collection is off, so cycles count too."""
    gc.collect()
    gc.disable()
    before = leftovers()
    yield lambda: leftovers() - before
    gc.enable()
