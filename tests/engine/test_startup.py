import subprocess
import sys

PROGRAM = """
import sys
from graphmill.engine.startup import import_onnx_ir
import_onnx_ir()
import onnx_ir as ir
assert "sympy" not in sys.modules
print(ir.SymbolicDim("n") * 2 + 1)
import sympy
print(sympy.__file__.endswith("__init__.py"))
"""


def test_sympy_is_imported_only_when_it_is_used():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["2*n + 1", "True"], done.stderr
