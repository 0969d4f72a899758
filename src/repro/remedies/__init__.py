"""The fixes that users import. Each loads on first use, with only the libraries it needs."""

from importlib import import_module
from typing import Any

_MODULES = {
    "RandomElasticDeformation": "elastic.transform",
    "RandomElasticDeformationd": "elastic.dictionary",
    "BatchElasticDeformation": "elastic.batch",
    "grid_patches": "slides.patches",
    "iter_grid_patches": "slides.patches",
    "LoadGridPatchd": "slides.transform",
    "MappedCacheDataset": "cache",
    "PatchQueue": "patch_queue",
    "PackedList": "packed_list",
    "SharedBatchLoader": "shared_loader",
}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        from repro.remedies.extras import missing

        message = f"{name} can't be imported: {missing(error.name, 'remedies')}"
        raise ModuleNotFoundError(message, name=error.name) from error


def __dir__() -> list[str]:
    return __all__
