"""Imports onnx_ir without waiting for SymPy, which it needs only for arithmetic on symbolic dimensions.

calib does no such arithmetic, and SymPy is half of the time and a third of the memory of all its imports.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# As it loads, onnx_ir puts these in a table, from which it only ever calls them.
_TABLED = ("Max", "Min", "Mod", "floor", "sqrt")


class _LazySympy(ModuleType):
    """Forwards to SymPy, and imports it on first use."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get("sympy") is self:
            if name in _TABLED:
                return lambda *arguments: getattr(self, name)(*arguments)
            del sys.modules["sympy"]
        return getattr(import_module("sympy"), name)


def import_onnx_ir() -> None:
    """For the command line, before any other thread runs. No other package sees the stand-in."""
    lazy = _LazySympy("sympy")
    sys.modules.setdefault("sympy", lazy)
    try:
        import_module("onnx_ir")
    finally:
        if sys.modules.get("sympy") is lazy:
            del sys.modules["sympy"]
