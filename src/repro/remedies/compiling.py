"""Compile a loop with numba and cache it, even in a read-only container."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numba


def compiled(*signatures: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """With signatures it compiles at once, and only those."""
    jit = numba.njit(list(signatures) or None, cache=True, nogil=True, **options)

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return jit(function)
        except RuntimeError:  # Neither the install nor the home folder can be written to.
            _use_temporary_cache()
            return jit(function)

    return decorate


def _use_temporary_cache() -> None:
    """Cache in a private folder that this process's workers inherit, until it exits."""
    folder, owner = tempfile.mkdtemp(prefix="repro-numba-"), os.getpid()
    os.environ["NUMBA_CACHE_DIR"] = folder
    numba.core.config.reload_config()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child runs this too.
            shutil.rmtree(folder, ignore_errors=True)
