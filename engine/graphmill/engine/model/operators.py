"""Operator schemas, attribute defaults and families of operators, from the ONNX standard."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from graphmill.engine.errors import unknown_name
from graphmill.engine.model.graphs import op_name, subgraphs

OLDEST_OPSET = 7  # before it, operators did not broadcast as numpy does
NEWEST_OPSET: int = onnx.defs.onnx_opset_version()

PLAIN_TYPES = frozenset(
    {ir.DataType.BOOL, ir.DataType.DOUBLE, ir.DataType.FLOAT, ir.DataType.FLOAT16}
    | {dtype for dtype in ir.DataType if dtype.is_integer() and dtype.bitwidth >= 8}
)
"""The element types that numpy and onnxruntime can pass to each other."""


def names(text: str) -> frozenset[str]:
    """A set of operator names, written as words."""
    return frozenset(text.split())


UNARY = names("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""")
"""Elementwise operators with one input."""
COMMUTATIVE = names("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Mul Or Xor")
"""Operators whose two inputs can be swapped."""
BROADCASTING = COMMUTATIVE | names("""
    BitShift Div Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Pow PRelu Sub Sum
    Where""")
"""Elementwise operators that broadcast their inputs against each other."""
REDUCTIONS = names("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""")
"""Operators that reduce along axes."""
RESHAPES = names("Flatten Reshape Squeeze Unsqueeze")
"""Operators that give their first input another shape, and leave its elements in their order."""
MOVES = RESHAPES | names("Concat Expand Gather Identity Slice Split Tile Transpose")
"""Operators that only select, repeat or reorder the elements of their data."""
SHAPE_READERS = names("Shape Size")
"""Operators whose result does not depend on the elements of their input."""
RANDOM = names("""
    Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike""")
"""Operators that draw random numbers."""


@dataclass(frozen=True)
class Signature:
    """One version of an operator."""

    schema: onnx.defs.OpSchema
    inputs: tuple[str, ...]
    defaults: Mapping[str, Any]
    """Every attribute, with None where it has no default."""

    def attribute_type(self, name: str) -> ir.AttributeType:
        kind: Any = self.schema.attributes[name].type
        return ir.AttributeType(int(kind))

    def accepts(self, dtypes: Sequence[ir.DataType | None]) -> bool:
        """Whether inputs of these types are allowed, as far as they are known."""
        formals, chosen = self.schema.inputs, dict[str, ir.DataType]()
        for index, dtype in enumerate(dtypes):
            if dtype is not None:
                formal = formals[min(index, len(formals) - 1)]
                if f"tensor({dtype.name.lower()})" not in formal.types:
                    return False
                if formal.is_homogeneous and chosen.setdefault(formal.type_str, dtype) != dtype:
                    return False
        return True


@cache
def signature(domain: str, op_type: str, opset: int | None) -> Signature | None:
    """None for an operator, or an opset, that the installed onnx does not know."""
    if opset is None or (not domain and not OLDEST_OPSET <= opset <= NEWEST_OPSET):
        return None
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None
    defaults = {
        name: _plain(ir.serde.deserialize_attribute(spec.default_value))
        if spec.default_value.type
        else None
        for name, spec in schema.attributes.items()
    }
    return Signature(schema, tuple(formal.name for formal in schema.inputs), defaults)


def _plain(attr: ir.Attr) -> Any:
    return list(attr.value) if isinstance(attr.value, tuple | list) else attr.value


def attribute(node: ir.Node, name: str, known: Signature | None) -> Any:
    """The attribute's value, else its default, else None."""
    if (attr := node.attributes.data.get(name)) is not None:
        return _plain(attr)
    return known.defaults.get(name) if known else None


def attribute_key(node: ir.Node, known: Signature | None) -> tuple[Any, ...]:
    """A hashable form of the attributes, the same whether or not defaults are stated."""
    key: list[tuple[str, object]] = []
    for name, attr in sorted(node.attributes.data.items()):
        if attr.type is ir.AttributeType.TENSOR and (tensor := attr.value).size <= 64:
            key.append((name, f"{tensor.dtype} {tensor.shape} {tensor.numpy().tolist()}"))
        elif attr.type in _SIMPLE_ATTRIBUTES:
            if (text := repr(_plain(attr))) != repr(known.defaults.get(name) if known else None):
                key.append((name, text))  # text, because -0.0 == 0.0
        else:
            key.append((name, node))  # graphs and large tensors are taken to differ
    return tuple(key)


_SIMPLE_ATTRIBUTES = {
    ir.AttributeType[kind + s] for kind in ("INT", "FLOAT", "STRING") for s in ("", "S")
}


def refers_to_caller(node: ir.Node) -> bool:
    """Whether an attribute of this node, in a function, takes its value from each call."""
    attributes = node.attributes.data
    return bool(attributes) and any(attr.is_ref() for attr in attributes.values())


@dataclass(frozen=True)
class OperatorFacts:
    """What a plugin knows of an operator that the standard does not define."""

    pure: bool = False
    """The same inputs always give the same outputs, so repeated nodes can be merged."""
    commutative: bool = False
    """Its two inputs can be swapped, so patterns match both orders."""


def is_commutative(node: ir.Node, declared: Mapping[str, OperatorFacts]) -> bool:
    name = op_name(node)
    return name in COMMUTATIVE or (name in declared and declared[name].commutative)


def is_random(operator: str, inputs: Sequence[object]) -> bool:
    """Whether a node draws random numbers. A Dropout counts if it has a `training_mode` input."""
    return operator in RANDOM or (operator == "Dropout" and any(inputs[2:]))


def is_pure(node: ir.Node, declared: Mapping[str, OperatorFacts] | None = None) -> bool:
    """Whether the same inputs always give the same outputs. Unknown operators may not."""
    if declared and (facts := declared.get(op_name(node))):
        return facts.pure
    if node.domain not in ("", "ai.onnx.ml") or is_random(op_name(node), node.inputs):
        return False
    return all(is_pure(inner, declared) for graph in subgraphs(node) for inner in graph)


def check_spelling(operators: Collection[str], keywords: Collection[str] = ()) -> None:
    """Raise ConfigError for a standard operator, or an attribute or input, that no opset has."""
    standard = [name for name in operators if "." not in name]
    for name in standard:
        if not onnx.defs.has(name):
            known = (schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)
            raise unknown_name("operator", name, known)
    if standard and len(standard) == len(operators):
        for keyword in keywords:
            if keyword not in _keywords(standard):
                raise unknown_name(f"{standard[0]} attribute", keyword, set(_keywords(standard)))


def _keywords(operators: Collection[str]) -> Iterator[str]:
    """The operators' attributes and inputs. The newest opset comes first, as it usually has
    them."""
    for name in operators:
        opset = onnx.defs.onnx_opset_version()
        while onnx.defs.has(name, opset):
            schema = onnx.defs.get_schema(name, opset)
            yield from schema.attributes
            yield from (formal.name for formal in schema.inputs)
            opset = schema.since_version - 1
