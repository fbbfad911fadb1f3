"""Passing values into and out of onnxruntime."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

from graphmill.engine.runtime.faults import RunError, TimedOut
from graphmill.engine.runtime.sessions import import_runtime, runtime_message

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Array = npt.NDArray[Any]
Feeds = Mapping[str, Any]
"""Values by name: arrays, or for ONNX's other types lists, dictionaries and None."""
Run = Callable[[Feeds], Mapping[str, Any]]
"""A function that takes a model's inputs by name, and returns its outputs by name."""

MAX_LOOP_S = 300.0
"""For one run of a graph with a Loop, which made-up inputs may never bring to an end."""
_NOT_IN_NUMPY = ("bfloat16", "float8", "float6", "float4", "int4", "int2")


@contextmanager
def runtime_errors() -> Iterator[None]:
    """Turn onnxruntime's exceptions into RunError. Lack of memory stays a MemoryError."""
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:
        if "bad_alloc" in str(error):
            raise MemoryError(runtime_message(error)) from None
        raise RunError(runtime_message(error)) from None


@contextmanager
def _time_limit(limit_s: float) -> Iterator[Any]:
    options = import_runtime().RunOptions()
    timer = threading.Timer(limit_s, setattr, (options, "terminate", True))
    timer.start()
    try:
        yield options
    except RunError:
        if options.terminate:
            raise TimedOut(f"a loop did not end within {limit_s:g} s") from None
        raise
    finally:
        timer.cancel()
        timer.join()


def runner(session: InferenceSession) -> Run:
    """A function that runs `session`, passing over any feed that it has no input for."""
    inputs = {v.name for v in (*session.get_inputs(), *session.get_overridable_initializers())}
    outputs = [value.name for value in session.get_outputs()]

    def run(feeds: Feeds) -> dict[str, Any]:
        taken = {name: value for name, value in feeds.items() if name in inputs}
        return dict(zip(outputs, run_session(session, taken, has_loops=False), strict=True))

    return run


def run_session(
    session: InferenceSession, feeds: Feeds, has_loops: bool, limit_s: float | None = None
) -> list[Any]:
    """Run a session and return all its outputs. Types that numpy lacks are ml_dtypes arrays."""
    time_limit = _time_limit(limit_s or MAX_LOOP_S) if has_loops else nullcontext()
    exotic = any(_is_exotic(output.type) for output in session.get_outputs())
    with time_limit as options, runtime_errors():
        given = {name: _to_runtime(value, exotic) for name, value in feeds.items()}
        if not exotic:
            return list(session.run(None, given, options))
        return [_from_runtime(value) for value in session.run_with_ort_values(None, given, options)]


def type_of(value: Any, fixed: bool = False) -> onnx.TypeProto:
    """A type that `value` has. Unless `fixed` it has no sizes, so a session serves every sample.

    A short list of integers keeps its length, which may be another value's rank.
    """
    if isinstance(value, list):
        element = type_of(value[0] if value else np.zeros(0, np.float32))
        element.tensor_type.ClearField("shape")
        return helper.make_sequence_type_proto(element)
    if not isinstance(value, np.ndarray):
        raise RunError("a map or an empty optional cannot be passed between segments")
    fixed = fixed or (value.dtype == np.int64 and value.ndim == 1 and value.size <= 8)
    shape = value.shape if fixed else [None] * value.ndim
    return helper.make_tensor_type_proto(_element_type(value), shape)


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in dtype_name(value.dtype)


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """The name of a dtype, cached because numpy takes ten microseconds to build it."""
    return dtype.name


@cache
def _is_exotic(type_name: str) -> bool:
    return any(word in type_name for word in _NOT_IN_NUMPY)


def _element_type(array: Array) -> int:
    if array.dtype.kind in "OUS":
        return onnx.TensorProto.STRING
    return int(helper.np_dtype_to_tensor_dtype(array.dtype))


def _to_runtime(value: Any, always_wrap: bool) -> Any:
    from onnxruntime import OrtValue

    if not isinstance(value, np.ndarray):
        return value
    value = np.require(value, requirements=["C", "A"])  # a weight inside a model file is unaligned
    if not _is_exotic(dtype_name(value.dtype)):
        return OrtValue.ortvalue_from_numpy(value) if always_wrap else value
    data = numpy_helper.from_array(value).raw_data
    wrapped = OrtValue.ortvalue_from_shape_and_type(list(value.shape), _element_type(value))
    ctypes.memmove(wrapped.data_ptr(), data, min(len(data), wrapped.tensor_size_in_bytes()))
    return wrapped


def _from_runtime(value: Any) -> Any:
    if not _is_exotic(value.data_type()):
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    proto = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return numpy_helper.to_array(proto)
