"""Measurements that are kept, so that they need not be taken again for a similar model."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Generic, TypeVar

import onnx_ir as ir
from pydantic import TypeAdapter, ValidationError

from graphmill.engine.model.graphs import bodies, op_name, walk
from graphmill.engine.model.tensors import constant
from graphmill.engine.runtime.caches import caches, kept_months
from graphmill.engine.runtime.target import Target
from graphmill.engine.samples.workloads import Workload

T = TypeVar("T")
_VERSION = 1
_MOST_SIZES = 8
"""An int64 constant up to this size is a shape or a list of axes, and not a weight."""
_PLAIN_TYPES = {ir.AttributeType[name] for name in ("INT", "INTS", "FLOAT", "STRING")}


class Remembered(Generic[T]):
    """A value of type `kind` that was measured in `target`, kept until the end of the next month.

    The `repr` of `key` must tell all else that the value depends on. The value is kept in the
    user's cache and in a job's state, unless the setting `remember` is off.
    """

    def __init__(self, kind: type[T], target: Target, key: object) -> None:
        facts = _VERSION, target.name, target.machine(), target.threads, key
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()
        self._names = [f"{month}/{digest}.json" for month in kept_months()]
        self._adapter, self._caches = TypeAdapter(kind), caches() if target.remembers else []

    def recall(self) -> T | None:
        """The value, or None if there is no recent one."""
        for cache, name in product(self._caches, self._names):
            with suppress(OSError, ValidationError):
                return self._adapter.validate_json(cache.read(name))
        return None

    def keep(self, value: T) -> None:
        """Store the value wherever that is possible. A cache may be read-only or out of reach."""
        for cache in self._caches:
            with suppress(OSError):
                cache.write(self._names[0], self._adapter.dump_json(value))

    def forget(self) -> None:
        """Remove the value."""
        for cache, name in product(self._caches, self._names):
            with suppress(OSError):
                cache.delete(name)


def architecture_key(model: ir.Model, workloads: Sequence[Workload]) -> object:
    """A key that is the same for models which differ only in their weights' values.

    It also holds the size of the typical `workloads`, to the nearest power of two.
    """
    typical = (load for load in workloads if load.size == "typical")
    counts = {load.name: sum(map(math.prod, load.shapes.values())) for load in typical}
    sizes = {name: round(math.log2(count or 1)) for name, count in counts.items()}
    return _structure(model), sizes


def _structure(model: ir.Model) -> str:
    digest, places = hashlib.sha256(repr(model.opset_imports).encode()), dict[ir.Value, int]()

    def described(value: ir.Value | None) -> object:
        if (tensor := constant(value)) is not None and tensor.size <= _MOST_SIZES:
            is_sizes = tensor.dtype is ir.DataType.INT64
            return tensor.numpy().tolist() if is_sizes else (tensor.dtype, tensor.shape)
        # A weight has a number too, because layers that share one take their forms together.
        number = value and places.setdefault(value, len(places))
        return number if tensor is None else (number, tensor.dtype, tensor.shape)

    for body in bodies(model):
        inputs = [(described(v), v.type, v.shape) for v in body.inputs]
        for node in (node for node in walk(body) if node.op_type != "Constant"):
            named = sorted(node.attributes.items())
            settings = [(name, one.value) for name, one in named if one.type in _PLAIN_TYPES]
            values = [*map(described, (*node.inputs, *node.outputs))]
            digest.update(repr((op_name(node), settings, values)).encode())
        digest.update(repr((inputs, [*map(described, body.outputs)])).encode())
    return digest.hexdigest()
