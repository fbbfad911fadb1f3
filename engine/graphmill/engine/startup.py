"""Importing onnx-ir without sympy, which is a third of a short run and which we never use."""

import sys
from importlib import import_module
from types import ModuleType

_DEFERRED = ("sympy", "onnx_ir._symbolic_shapes")


class _Deferred(ModuleType):
    """Stands for a module, and imports it when one of its names is first needed."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        _withdraw()
        return getattr(import_module(self.__name__), name)


def _withdraw() -> None:
    for name in _DEFERRED:
        if isinstance(sys.modules.get(name), _Deferred):
            del sys.modules[name]


def import_onnx_ir() -> None:
    """Only onnx-ir keeps the stand-ins: whoever imports sympy later gets the real one."""
    for name in _DEFERRED:
        sys.modules.setdefault(name, _Deferred(name))
    try:
        import_module("onnx_ir")
    finally:
        _withdraw()
