"""A function named as `file.py:function`. Only the measured processes run the file."""

import importlib.util
import symtable
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repro.errors import InputError


@dataclass(frozen=True)
class FileFunction:
    path: Path
    name: str

    def load(self) -> Callable[..., Any]:
        """Import the file under its own name, so that spawned workers can import its classes."""
        root = self.path.parent
        while (root / "__init__.py").is_file() and root != root.parent:
            root = root.parent
        parts = self.path.relative_to(root).with_suffix("").parts
        if any("." in part for part in parts):
            raise InputError(
                f"loader: Python can't import {self.path}. Take the dots from its name"
            )
        sys.path.insert(0, str(root))
        module = importlib.import_module(".".join(parts))
        if Path(getattr(module, "__file__", None) or "").resolve() != self.path:
            raise InputError(
                f"loader: another module is called {module.__name__}. Rename {self.path}"
            )
        function: Callable[..., Any] = getattr(module, self.name)
        return function


def find_function(where: str) -> FileFunction:
    """Check what can be checked without running the file."""
    file, _, name = where.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise InputError(f"loader is {where!r}, but takes file.py:function, as in train.py:loader")
    path = Path(file).expanduser().resolve()
    try:
        source = importlib.util.decode_source(path.read_bytes())
        names = symtable.symtable(source, str(path), "exec").get_identifiers()
    except OSError as error:
        raise InputError(f"loader: can't read {path}: {error.strerror}") from error
    except (SyntaxError, ValueError) as error:
        raise InputError(f"loader: {path} is not valid Python: {error}") from error
    if name not in names and "import *" not in source:
        raise InputError(f"loader: {path} defines no {name!r} at its top level")
    return FileFunction(path, name)
