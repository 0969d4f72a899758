from collections import Counter

import pytest
import tifffile

from repro.remedies.slides.level import Level

from .support import noise


@pytest.fixture(scope="session")
def small_slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("slide") / "small.tif"
    tifffile.imwrite(path, noise((75, 109, 3)), tile=(16, 32), compression="zlib")
    return path


@pytest.fixture
def decoded(monkeypatch):
    """A function that gives how often each tile has been decoded."""
    tiles, decode = [], Level.tile

    def counted(level, *position):
        tiles.append(position)
        return decode(level, *position)

    monkeypatch.setattr(Level, "tile", counted)
    return lambda: Counter(tiles)
