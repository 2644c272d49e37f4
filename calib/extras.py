"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any

from calib.errors import CalibError


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, or raise an error that names the extra to install."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise CalibError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"In calib's folder, run: pip install '.[{extra}]'"
        ) from error
