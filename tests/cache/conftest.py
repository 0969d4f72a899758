import pytest

from .helpers import write_pair


@pytest.fixture
def items(tmp_path):
    return [write_pair(tmp_path, seed) for seed in range(2)]


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def loads(monkeypatch):
    """The names that MONAI has been asked to load."""
    from monai.transforms import LoadImage

    names, load = [], LoadImage.__call__

    def counted(self, name, *args):
        names.append(name)
        return load(self, name, *args)

    monkeypatch.setattr(LoadImage, "__call__", counted)
    return names
