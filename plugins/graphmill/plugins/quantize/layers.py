"""What every kind of layer has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

import numpy as np
import onnx_ir as ir

from graphmill.engine import Array, GraphEditor, Target
from graphmill.plugins.quantize.statistics import Statistics

FIRST_INT8_OPSET = 10
FIRST_PAIRS_OPSET = 13  # in which DequantizeLinear takes a step for each channel
MICROSOFT = "com.microsoft"

Tensors = Mapping[str, ir.TensorProtocol]
"""A layer's weights in one form, by their role."""
Operands = Sequence[ir.Value | None]


Kernel = Literal[
    "float", "stored", "static", "pairs", "rows", "split", "batch", "blocks", "shared"
]  # fmt: skip
_BLOCKS_SINCE = {4: "1.19", 8: "1.22"}


@dataclass(frozen=True)
class Form:
    """One way to compute a layer."""

    kernel: Kernel
    bits: int = 8
    block: int = 0
    smoothing: Literal["peak", "spread"] | None = None
    """The statistic of each input channel by which it is evened out against the weights."""
    is_centred: bool = False
    outliers: int = 0
    """How many input channels, those of the widest range, are multiplied in float."""
    is_unsigned: bool = False
    """Whether the weights are uint8, whose slower kernel lets them use all eight bits."""
    keeps_peaks: bool = False
    """Whether each output's largest weight is kept in float, so the others get a finer step."""
    is_rotated: bool = False
    """Whether groups of input channels are mixed first, which spreads out their outliers."""

    def __str__(self) -> str:
        words = {
            "float": "float",
            "stored": f"int{self.bits} weights" + f" in blocks of {self.block}" * bool(self.block),
            "static": "int8 with ranges from samples",
            "pairs": "int8 with ranges from samples, as QDQ pairs",
            "rows": "int8 scaled by row",
            "split": "int8 with the input in two parts",
            "batch": "int8 scaled by batch",
            "blocks": f"{self.bits}-bit blocks of {self.block}",
            "shared": "read from the tied layer",
        }
        details = {
            "unsigned weights": self.is_unsigned,
            f"{self.outliers} channels in float": self.outliers,
            "largest weights in float": self.keeps_peaks,
            "rotated": self.is_rotated,
            "centred": self.is_centred,
            f"smoothed by {self.smoothing}": self.smoothing,
        }
        return ", ".join([words[self.kernel], *(text for text, has in details.items() if has)])

    @property
    def since(self) -> str | None:
        """The onnxruntime from which this form loads and runs fast, if that is a recent one."""
        return _BLOCKS_SINCE[self.bits] if self.kernel == "blocks" else None

    @property
    def has_fixed_range(self) -> bool:
        return self.kernel in ("static", "pairs")

    @property
    def is_shareable(self) -> bool:
        """Whether a tied table can look its rows up in the weights of a layer in this form."""
        is_rearranged = self.kernel == "stored" and (self.block or self.keeps_peaks)
        return self.kernel != "float" and self.bits >= 8 and not is_rearranged

    @property
    def bare(self) -> "Form":
        """The form that is timed for this one. Stored weights are floats once they are loaded."""
        if self.kernel in ("stored", "shared"):
            return FLOAT
        return replace(self, smoothing=None, is_centred=False)


FLOAT, STORED, STATIC, SHARED = Form("float"), Form("stored"), Form("static"), Form("shared")
STORED_16 = Form("stored", 16)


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
        self.wants_pairs = target.runtime()[0] != "onnxruntime"
        """Other runtimes lack QLinearConv, and make their own of a Conv between QDQ pairs."""
        self.quantized: dict[ir.Value, tuple[ir.Value, ir.Value, ir.Value]] = {}
        """Float values that exist as uint8 too: that value, its scale and its zero point."""

    def cast(self, value: ir.Value, old: ir.DataType, new: ir.DataType) -> ir.Value:
        return value if old is new else self.op("Cast", value, to=int(new))

    def expanded(self, weights: ir.TensorProtocol, steps: ir.TensorProtocol) -> ir.Value:
        """Integer weights as floats. onnxruntime folds this on load, but not DequantizeLinear."""
        floats = self.op("Cast", self.constant(weights, "weights"), to=int(ir.DataType.FLOAT))
        return self.op("Mul", floats, self.constant(steps, "steps"))

    def rotated(self, x: ir.Value, rotation: ir.TensorProtocol) -> ir.Value:
        """`x` with each group of its channels multiplied by `rotation`."""
        groups = self.constant(np.array([-1, rotation.shape[0]], np.int64), "groups")
        rows = self.op("Reshape", x, groups)
        mixed = self.op("MatMul", rows, self.constant(rotation, "rotation"))
        return self.op("Reshape", mixed, self.op("Shape", x), allowzero=1)

    def along_axis(self, operator: str, x: ir.Value, axis: int, input_since: int) -> ir.Value:
        """An operator whose `axes` are an attribute before the opset `input_since`."""
        if self.opset < input_since:
            return self.op(operator, x, axes=[axis])
        return self.op(operator, x, self.constant(np.array([axis], np.int64), "axes"))


@dataclass
class Occurrence:
    """One place in the graph where a layer is computed."""

    nodes: list[ir.Node]
    """The nodes that a form replaces. The first reads the operands."""
    outputs: list[ir.Value]

    @property
    def input(self) -> ir.Value:
        value = self.nodes[0].inputs[0]
        assert value is not None
        return value


@dataclass(eq=False)
class Layer(ABC):
    """Weights that take one form together, wherever they are used."""

    name: str
    weights: list[ir.Value]
    dtype: ir.DataType
    sites: list[Occurrence] = field(default_factory=list, kw_only=True)

    channel_axis: ClassVar[int] = -1

    @abstractmethod
    def forms(self, allowed: Allowed) -> list[Form]:
        """The forms other than float that suit this layer."""

    @abstractmethod
    def size_bytes(self, form: Form) -> int: ...

    @abstractmethod
    def encode(self, form: Form, seen: Statistics, is_rough: bool = False) -> dict[str, Array]:
        """The tensors of a form. Rough ones skip the careful rounding, and serve for timing."""

    @abstractmethod
    def emit(self, out: Emitter, xs: Operands, form: Form, tensors: Tensors) -> list[ir.Value]:
        """Make the nodes that compute a site's outputs from the inputs of its first node."""

    def observed(self, site: Occurrence) -> list[ir.Value]:
        """The values that calibration shows to `observe`."""
        return []

    def observe(self, seen: Statistics, arrays: Sequence[Array]) -> None:
        """Add one sample's `observed` values to `seen`."""
        raise NotImplementedError

    def local_errors(self, forms: Sequence[Form], seen: Statistics) -> dict[Form, float]:
        """The relative error of the layer's own output in each form, where it can be told."""
        return {}

    def stored_forms(self) -> list[Form]:
        """The forms that only make the file smaller."""
        return [STORED, STORED_16] if self.dtype is ir.DataType.FLOAT else [STORED]

    def signature(self) -> Hashable | None:
        """Equal for layers that take the same time on the same input; None if it takes none."""
        return None

    def for_timing(self) -> tuple[Self, float]:
        """A layer that is quick to time, and how many times longer this one takes."""
        return self, 1.0

    def shape_to_time(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A common input shape, whose time for each element stands for that of `shape`."""
        return shape

    def overhead_steps(self, form: Form) -> int:
        """How many steps like that of `emit_overhead` the form adds to its kernel."""
        return 0

    def emit_overhead(self, out: Emitter, x: ir.Value) -> ir.Value:
        """Make the step that some forms add to their kernel, so that it can be timed."""
        raise NotImplementedError


def weight_tensor(value: ir.Value) -> ir.TensorProtocol:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    return tensor


def only_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if it is in the same graph and nothing else needs the value."""
    readers = [use.node for use in value.uses()]
    is_private = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if is_private and readers[0].graph is value.graph else None


def common_count(count: int, most: int) -> int:
    """The power of two that is nearest to `count`, up to `most`."""
    return min(int(2 ** round(math.log2(count))), most)
