"""Numba, for loops that NumPy cannot express."""

from collections.abc import Callable
from typing import Any

import numba

# Without Numba's runtime, arrays are not reference-counted, and a function cannot allocate any.
_OPTIONS: dict[str, Any] = {"nogil": True, "_nrt": False}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that compiles a function on its first call, and caches the result on disk."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Nowhere to keep the cache: neither the package nor the home folder is writable.
        return numba.njit(**_OPTIONS)(function)
