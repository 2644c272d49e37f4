import subprocess
import sys

SCRIPT = """
import sys
from calib._util.lazy_sympy import import_onnx_ir

import_onnx_ir()
import onnx_ir

print("sympy" in sys.modules)
print((onnx_ir.SymbolicDim("max(N, 4)") * 2).evaluate({"N": 3}))
import sympy

print(sympy.Max(2, 3), type(sympy).__name__)
"""


def test_onnx_ir_loads_without_sympy_and_still_does_symbolic_arithmetic():
    printed = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    ).stdout
    assert printed.splitlines() == ["False", "8", "3 module"]
