"""What every kind of layer has in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import onnx_ir as ir

from graphmill.engine import Array, GraphEditor, Target
from graphmill.plugins.quantize.statistics import Statistics

FIRST_INT8_OPSET = 10
MICROSOFT = "com.microsoft"

Tensors = Mapping[str, ir.TensorProtocol]
"""A layer's weights in one form, by their role."""


@dataclass(frozen=True)
class Form:
    """One way to compute a layer."""

    kernel: Literal["float", "stored", "static", "rows", "batch", "blocks", "shared"]
    bits: int = 8
    block: int = 0
    smoothing: Literal["peak", "spread"] | None = None
    """The statistic of each input channel by which it is evened out against the weights."""
    is_centred: bool = False
    outliers: int = 0
    """How many input channels, those of the widest range, are multiplied in float."""

    def __str__(self) -> str:
        words = {
            "float": "float",
            "stored": "int8 weights",
            "static": "int8 with ranges from samples",
            "rows": "int8 scaled by row",
            "batch": "int8 scaled by batch",
            "blocks": f"{self.bits}-bit blocks of {self.block}",
            "shared": "read from the tied layer",
        }
        smoothed = [f"smoothed by {self.smoothing}"] if self.smoothing else []
        split = [f"{self.outliers} channels in float"] if self.outliers else []
        return ", ".join([words[self.kernel], *split, *["centred"] * self.is_centred, *smoothed])

    @property
    def is_shareable(self) -> bool:
        """Whether a tied table can look its rows up in the weights of a layer in this form."""
        return self.kernel != "float" and self.bits == 8 and not self.outliers

    @property
    def bare(self) -> "Form":
        """This form without what it does to its input first."""
        return replace(self, smoothing=None, is_centred=False)


FLOAT, STORED, STATIC, SHARED = Form("float"), Form("stored"), Form("static"), Form("shared")


@dataclass(frozen=True)
class Allowed:
    """What decides which forms a layer is offered."""

    opset: int
    may_fuse: bool
    """Whether the target has onnxruntime's own operators."""
    for_size: bool
    batch_independent: bool


class Emitter(GraphEditor):
    """Makes the nodes of forms."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        super().__init__(model, "quantize")
        self.opset, self.may_fuse = model.opset_imports[""], target.allows(MICROSOFT)
        self.quantized: dict[ir.Value, tuple[ir.Value, ir.Value, ir.Value]] = {}
        """Float values that exist as uint8 too: that value, its scale and its zero point."""

    def cast(self, value: ir.Value, old: ir.DataType, new: ir.DataType) -> ir.Value:
        return value if old is new else self.op("Cast", value, to=int(new))

    def expanded(self, weights: ir.TensorProtocol, steps: ir.TensorProtocol) -> ir.Value:
        """Integer weights as floats. onnxruntime folds this on load, but not DequantizeLinear."""
        floats = self.op("Cast", self.constant(weights, "weights"), to=int(ir.DataType.FLOAT))
        return self.op("Mul", floats, self.constant(steps, "steps"))


@dataclass
class Occurrence:
    """One place in the graph where a layer is computed."""

    nodes: list[ir.Node]
    """The nodes that a form replaces. The first reads the input."""
    outputs: list[ir.Value]
    input_index: int = 0

    @property
    def input(self) -> ir.Value:
        value = self.nodes[0].inputs[self.input_index]
        assert value is not None
        return value


@dataclass(eq=False)
class Layer(ABC):
    """Weights that take one form together, wherever they are used."""

    name: str
    weights: list[ir.Value]
    dtype: ir.DataType
    sites: list[Occurrence] = field(default_factory=list, kw_only=True)

    @abstractmethod
    def forms(self, allowed: Allowed) -> list[Form]:
        """The forms other than float that suit this layer."""

    @abstractmethod
    def size_bytes(self, form: Form) -> int: ...

    @abstractmethod
    def encode(self, form: Form, seen: Statistics, is_rough: bool = False) -> dict[str, Array]:
        """The tensors of a form. Rough ones skip the careful rounding, and serve for timing."""

    @abstractmethod
    def emit(self, out: Emitter, x: ir.Value, form: Form, tensors: Tensors) -> list[ir.Value]:
        """Make the nodes that compute a site's outputs from its input `x`."""

    def observed(self, site: Occurrence) -> list[ir.Value]:
        """The values that calibration shows to `observe`."""
        return []

    def observe(self, seen: Statistics, arrays: Sequence[Array]) -> None:
        """Add one sample's `observed` values to `seen`."""
        raise NotImplementedError

    def local_errors(self, forms: Sequence[Form], seen: Statistics) -> dict[Form, float]:
        """The relative error of the layer's own output in each form, where it can be told."""
        return {}

    def signature(self) -> Hashable | None:
        """Equal for layers that take the same time on the same input; None if it takes none."""
        return None

    def for_timing(self) -> tuple[Self, float]:
        """A layer that is quick to time, and how many times longer this one takes."""
        return self, 1.0

    def emit_overhead(self, out: Emitter, x: ir.Value) -> ir.Value:
        """Make the step that some forms add to their kernel, so that it can be timed."""
        raise NotImplementedError


def weight_tensor(value: ir.Value) -> ir.TensorProtocol:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    return tensor
