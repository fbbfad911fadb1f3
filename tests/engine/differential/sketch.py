"""A random graph under construction, with enough known of each value to go on from it."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

F16, F32, F64, I32, I64, BOOL = map(np.dtype, ["f2", "f4", "f8", "i4", "i8", "?"])
DYNAMIC = ("N", "M")
SIZES = (1, 1, 2, 2, 3, 4, 4, 6, "N", "N", "M")
# The opset from which a setting is an input and no longer an attribute.
INPUT_SINCE = {"Slice": 10, "Pad": 11, "Squeeze": 13, "Unsqueeze": 13, "Split": 13, "ReduceSum": 13}


@dataclass(frozen=True)
class Value:
    name: str
    dtype: np.dtype
    shape: tuple
    """Numbers, and for dynamic sizes a text that is equal only for equal sizes."""
    exact: bool = True
    """Whether no right rewrite can change its rounding, so that steps and tests may follow."""

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_float(self):
        return self.dtype.kind == "f"


def combined(dims, sign):
    """The sum or the product of sizes."""
    total = (sum if sign == "+" else math.prod)(d for d in dims if isinstance(d, int))
    texts = sorted(d for d in dims if isinstance(d, str))
    if not texts or (sign == "*" and not total):
        return total
    terms = texts + [str(total)] * (total != (sign == "*"))
    return terms[0] if len(terms) == 1 else f"({sign.join(terms)})"


def broadcast(*shapes):
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((dim for dim in column if dim != 1), 1) for column in columns)


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Sketch(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.noise = np.random.default_rng(seed)
        self.opset = self.choice([9, 11, 12, 13, 14, 17, 18, 18, 20, 23, 23, 23])
        self.math = self.choice(["safe"] * 6 + ["finite", "aggressive"])
        self.float = self.choice([F32] * 10 + [F16, F64])
        self.inputs, self.values, self.nodes, self.weights, self.functions = [], [], [], [], []
        self.depth = self.names = 0
        self.in_function = False
        self.float_bytes = 8
        self.takes_empty = True
        self.takes_nan = self.math == "safe"
        self.names_are_true = True
        """Whether input dimensions of one name are equal."""

    def chance(self, probability):
        return self.random() < probability

    def rarely(self, usual, *others):
        """The usual choice, or now and then a near miss that a rule must not take for it."""
        return self.choice(others) if self.chance(0.07) else usual

    def name(self):
        self.names += 1
        return f"v{self.names}"

    def axis(self, rank):
        return self.written(self.randrange(rank), rank)

    def written(self, axis, rank):
        return axis - rank if self.opset >= 11 and self.chance(0.4) else axis

    def random_shape(self, rank=None):
        return tuple(
            self.choices(SIZES, k=self.choice([0, 1, 2, 2, 3, 3, 4]) if rank is None else rank)
        )

    def thinned(self, shape):
        """A shape that broadcasts to `shape`, or rarely one of a higher rank."""
        kept = tuple(1 if self.chance(0.4) else dim for dim in shape[self.randint(0, len(shape)) :])
        return self.rarely(kept, (1, *shape), (1,) * (len(shape) + 1), (2, *shape))

    def input(self, shape, dtype=None):
        """A new input, or where there can be none, a constant."""
        dtype = dtype or self.float
        if self.in_function or any(isinstance(d, str) and d not in DYNAMIC for d in shape):
            return self.weight(tuple(d if isinstance(d, int) else 1 for d in shape), dtype)
        self.inputs.append(value := Value(self.name(), dtype, tuple(shape)))
        return value

    def pick(self, fits, shape=None, dtype=None):
        """A recent value that fits, or else a new input."""
        for value in reversed(self.values):
            if fits(value) and self.chance(0.75):
                return value
        value = self.input(self.random_shape() if shape is None else shape, dtype)
        self.values.append(value)
        return value

    def constant(self, data, dtype=I64):
        array, name = np.asarray(data).astype(dtype), self.name()
        if self.in_function or self.chance(0.15):
            value = numpy_helper.from_array(array)
            self.nodes.append(helper.make_node("Constant", [], [name], value=value))
        else:
            self.weights.append(numpy_helper.from_array(array, name))
        return Value(name, array.dtype, array.shape)

    def weight(self, shape, dtype, low=-2.0):
        """Quarters, none of them 0."""
        data = self.noise.integers(4 * low, 8, shape)
        data = np.where(data >= 0, data + 1, data)
        return self.constant(
            data > 0 if dtype == BOOL else data / 4 if dtype.kind == "f" else data, dtype
        )

    def op(self, op_type, *inputs, shape=None, dtype=None, exact=True, shapes=None, **attributes):
        """Add a node. Its output is by default like its first input; `shapes` gives several."""
        given = [value for value in inputs if value]
        exact = exact and all(value.exact for value in given)
        dtype, shape = dtype or given[0].dtype, given[0].shape if shape is None else shape
        self.float_bytes = min(self.float_bytes, dtype.itemsize if dtype.kind == "f" else 8)
        outputs = [Value(self.name(), dtype, tuple(each), exact) for each in shapes or [shape]]
        attributes = {key: value for key, value in attributes.items() if value is not None}
        names = [[value.name if value else "" for value in side] for side in (inputs, outputs)]
        while names[0] and not names[0][-1]:
            names[0].pop()
        self.nodes.append(helper.make_node(op_type, *names, **attributes))
        self.values += outputs
        return outputs if shapes else outputs[0]

    def set_op(self, op_type, x, settings, **more):
        """An operator whose `settings` are attributes or inputs, depending on the opset."""
        if self.opset < INPUT_SINCE.get(op_type, 18):
            return self.op(op_type, x, **settings, **more)
        lists = [
            v if v is None or isinstance(v, Value) else self.constant(v) for v in settings.values()
        ]
        return self.op(op_type, x, *lists, **more)

    def binary(self, op_type, left, right, **more):
        """Either operand may be a number. Commutative operands come in any order."""
        like = left if isinstance(left, Value) else right
        pair = [v if isinstance(v, Value) else self.constant(v, like.dtype) for v in (left, right)]
        if op_type in ("Add", "Mul"):
            self.shuffle(pair)
        more.setdefault("exact", not like.is_float)
        return self.op(op_type, *pair, shape=broadcast(*(v.shape for v in pair)), **more)

    def hidden(self, make):
        """What `make` gives, with none of the values on its way offered to later motifs."""
        count = len(self.values)
        value = make()
        del self.values[count:]
        return value

    def size(self, x, axis):
        """A one-element list with the size of an axis, read as exporters variously do."""
        if self.opset >= 15 and self.chance(0.3):
            return self.op("Shape", x, start=axis, end=axis + 1, shape=(1,), dtype=I64)
        whole, way = self.op("Shape", x, shape=(x.rank,), dtype=I64), self.randrange(3)
        if way == 0:
            return self.set_op("Slice", whole, {"starts": [axis], "ends": [axis + 1]}, shape=(1,))
        if way == 1:
            return self.op("Gather", whole, self.constant([self.written(axis, x.rank)]), shape=(1,))
        scalar = self.op("Gather", whole, self.constant(axis), shape=())
        return self.set_op("Unsqueeze", scalar, {"axes": [0]}, shape=(1,))

    def sizes(self, entries):
        """A list of sizes. An entry is a number, or values and axes whose sizes multiply."""

        def part(entry):
            if isinstance(entry, int):
                return self.constant([entry])
            total, *rest = (self.size(x, axis) for x, axis in entry)
            for factor in rest:
                total = self.binary("Mul", total, factor)
            return total

        if all(isinstance(entry, int) for entry in entries):
            return self.constant(entries)
        return self.hidden(
            lambda: self.op("Concat", *map(part, entries), axis=0, shape=(len(entries),))
        )

    def entries(self, shape):
        """`shape` as `sizes` takes it, with each dynamic size read from any value that has it."""
        every = [*self.values, *([] if self.in_function else self.inputs)]
        places = [(x, axis) for x in every for axis in range(x.rank)]
        return [
            dim
            if isinstance(dim, int)
            else [self.choice([p for p in places if p[0].shape[p[1]] == dim])]
            for dim in shape
        ]

    def scope(self, build, inputs=(), name="body"):
        """A subgraph whose outputs `build` makes. It sees the values outside it."""
        outer = self.nodes, self.weights, self.values
        self.nodes, self.weights, self.values = [], [], [*self.values, *inputs]
        self.depth += 1
        outputs = [
            self.op("Identity", v) if v in outer[2] or self.chance(0.2) else v for v in build()
        ]
        made = {name for node in self.nodes for name in node.output}
        outputs = [value if value.name in made else self.op("Identity", value) for value in outputs]
        graph = self.graph(inputs, outputs, name)
        self.depth -= 1
        self.nodes, self.weights, self.values = outer
        return graph

    def graph(self, inputs, outputs, name):
        def declare(value, says_sizes):
            dims = [
                d if says_sizes and (isinstance(d, int) or d in DYNAMIC) else None
                for d in value.shape
            ]
            return helper.make_tensor_value_info(value.name, element_type(value.dtype), dims)

        ends = [declare(v, True) for v in inputs], [declare(v, False) for v in outputs]
        return helper.make_graph(self.nodes, name, *ends, self.weights)

    def model(self):
        made = {name for node in self.nodes for name in node.output}
        read = {name for node in self.nodes for name in node.input}
        values = [value for value in self.values if value.name in made] or self.values
        kept = [v for v in values[:-1] if self.chance(0.04 if v.name in read else 0.8)]
        graph = self.graph(self.inputs, [*kept, values[-1]], "g")
        for dim in (dim for value in graph.input for dim in value.type.tensor_type.shape.dim):
            if dim.dim_param and self.chance(0.04):  # then it may be 1 where its namesakes are not
                dim.ClearField("dim_param")
                self.takes_empty = False  # it and its namesakes would be two dimensions at 0
        self.misdeclare(graph)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("own", 1)]
        model = onnx.ModelProto(ir_version=10, opset_import=opsets[: 1 + bool(self.functions)])
        model.graph.CopyFrom(graph)
        model.functions.extend(self.functions)
        return model

    def misdeclare(self, graph):
        """Now and then declare shapes as exporters do: one name for two sizes, or stale numbers."""
        if self.chance(0.2):
            self.names_are_true = False
            for dim in (dim for value in graph.input for dim in value.type.tensor_type.shape.dim):
                if dim.dim_param:
                    dim.dim_param = "N"
        if self.chance(0.2):
            traced = self.choice([{"N": 5, "M": 3}, {"N": "N", "M": "N"}, {"N": -1, "M": -1}])
            outputs = {value.name: value for value in graph.output}
            made = {name for node in graph.node for name in node.output}
            for value in (v for v in self.values if v.name in made and self.chance(0.7)):
                dims = [dim if isinstance(dim, int) else traced.get(dim) for dim in value.shape]
                stale = helper.make_tensor_value_info(value.name, element_type(value.dtype), dims)
                (outputs.get(value.name) or graph.value_info.add()).CopyFrom(stale)

    def rounded(self, value):
        """`value`, from operators that differ among themselves in what they make of NaN."""
        self.takes_nan = False
        index = self.values.index(value)
        self.values[index] = replace(value, exact=False)
        return self.values[index]
