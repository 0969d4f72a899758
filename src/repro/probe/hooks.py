"""Patch each library just after the script imports it, so that the probe imports none itself."""

from __future__ import annotations

import sys
from typing import Any

from .events import harmless
from .patches import PATCHES

_pending = dict(PATCHES)


@harmless
def _patch(name: str, module: Any) -> None:
    _pending.pop(name)(module)


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _patch(module.__name__, module)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name in _pending:
            for finder in sys.meta_path:
                find = None if finder is cls else getattr(finder, "find_spec", None)
                spec = find and find(name, path, target)
                if spec and spec.loader:
                    spec.loader = _PatchingLoader(spec.loader)
                    return spec
        return None


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for name in list(_pending):
        if name in sys.modules:
            _patch(name, sys.modules[name])
