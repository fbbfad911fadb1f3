"""Assertions for rules and passes, on models written as ONNX text and on the trap models.

A trap's `traps/NAME.json` may give `cases` (sizes in `dims`, values in `inputs`), a limit
`max_bytes`, and in `keeps_ops` the least number of nodes of an operator that must remain.
"""

import copy
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx.printer
import onnx_ir as ir

from graphmill.engine.model.graphs import bodies, op_name, subgraphs, walk
from graphmill.engine.model.operators import COMMUTATIVE, attribute_key, signature
from graphmill.engine.model.protos import Outline, fixed_sizes
from graphmill.engine.model.save import to_proto
from graphmill.engine.model.tensors import constant
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.passes.explain import explain_rule
from graphmill.engine.passes.registry import Registry, load_plugins
from graphmill.engine.runtime.sessions import open_session
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.settings import Settings
from graphmill.engine.verify.inputs.generate import Style, generate
from graphmill.engine.verify.inputs.roles import find_roles
from graphmill.engine.verify.inputs.sizes import tensor_type
from graphmill.engine.verify.network import Network
from graphmill.engine.verify.tolerance import Tolerance

DEFAULT_OPSET = 18
TRAPS = Path(__file__).with_name("traps")


def parse_model(text: str, opset: int = DEFAULT_OPSET) -> onnx.ModelProto:
    """A model from ONNX text, in which the `<ir_version: ...>` header may be left out."""
    if not text.lstrip().startswith(("<", "#")):
        text = f'<ir_version: 10, opset_import: ["" : {opset}]> {text}'
    return onnx.parser.parse_model(text)


def run_passes(
    model: onnx.ModelProto, registry: Registry | None = None, **settings: Any
) -> tuple[onnx.ModelProto, dict[str, int]]:
    """The model after the chain, strictly and without verification, and the rules that fired."""
    load = partial(_load, model.SerializeToString())
    outcome = run_chain(load, Settings(strict=True, **settings), registry or load_plugins())
    fired = {name: n for report in outcome.reports for name, n in report.rewrites.items()}
    return to_proto(outcome.context.model), fired


def _load(serialized: bytes) -> ir.Model:
    proto = onnx.load_from_string(serialized)
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    return ir.serde.deserialize_model(proto)


def explain(
    rule: str,
    text: str,
    *,
    node: str | None = None,
    opset: int = DEFAULT_OPSET,
    registry: Registry | None = None,
    **settings: Any,
) -> str:
    """Why `rule` leaves `node`, or each node that could be its root: the failed match or guard."""
    registry, settings = _with_chain(rule, registry, settings)
    load = partial(_load, parse_model(text, opset).SerializeToString())
    return "\n".join(explain_rule(load, rule, node, Settings(**settings), registry))


def assert_rewrites(
    rule: str,
    before: str,
    after: str,
    *,
    opset: int = DEFAULT_OPSET,
    feeds: Sequence[Feeds] = (),
    registry: Registry | None = None,
    **settings: Any,
) -> None:
    """`rule` fires, and the chain turns `before` into `after`, names of inner values aside.

    The result must also pass ONNX's checker, compute the same (on `feeds`, or on random inputs at
    several sizes) and be left alone by a second run. The chain is `fold` and the rule's pass,
    unless `settings`, which are those of `Settings`, name one. For a transform, give what it counts
    as `rule`.
    """
    registry, settings = _with_chain(rule, registry, settings)
    source = parse_model(before, opset)
    result, fired = run_passes(source, registry, **settings)
    shown = onnx.printer.to_text(result.graph)
    if rule not in fired:
        is_rule = any(known.name == rule for p in registry.passes.values() for known in p.rules)
        why = explain(rule, before, opset=opset, registry=registry, **settings) if is_rule else ""
        raise AssertionError(f"{rule} did not fire; these did: {fired}\n{why}\n{shown}")
    expected = parse_model(after, settings.get("opset", opset))
    assert _structure(result) == _structure(expected), f"the result differs:\n{shown}"
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(source, result, feeds, Settings(**settings).verify.tolerance)
    _, again = run_passes(result, registry, **settings)
    assert not again, f"a second run changed the result: {again}"


def assert_unchanged(
    rule: str,
    text: str,
    *,
    opset: int = DEFAULT_OPSET,
    registry: Registry | None = None,
    **settings: Any,
) -> None:
    """`rule` declines this valid model. Give each guard such a test."""
    registry, settings = _with_chain(rule, registry, settings)
    source = parse_model(text, opset)
    onnx.checker.check_model(source)
    result, fired = run_passes(source, registry, **settings)
    assert rule not in fired, f"{rule} fired:\n{onnx.printer.to_text(result.graph)}"


def assert_same_outputs(
    source: onnx.ModelProto,
    result: onnx.ModelProto,
    feeds: Sequence[Feeds] = (),
    tolerance: float | None = None,
) -> None:
    """Assert that both models compute the same on each input that `source` accepts.

    It must accept at least one. Values are compared as verification compares them, and `tolerance`
    is its setting.
    """
    old, new = (open_session(model.SerializeToString()) for model in (source, result))
    refusals = []
    for feed in (cases := list(feeds or _random_feeds(result))):
        try:
            expected = old.run(None, feed)
        except Exception as error:  # onnxruntime's errors share no base class
            refusals.append(error)
            continue
        for want, got in zip(expected, new.run(None, feed), strict=True):
            found = Tolerance(tolerance).distance(want, got).text
            assert not found, f"an output {found}"
    assert len(refusals) < len(cases), f"the source never ran, so pass feeds: {refusals[0]}"


def random_feed(model: onnx.ModelProto, seed: int, sizes: Mapping[str, int]) -> dict[str, Any]:
    """Inputs as verification generates them, with these sizes of named dimensions; others are 2."""
    network = Network(Outline(copy.deepcopy(model), ir.serde.deserialize_tensor))
    roles = find_roles(network)
    declared = {name: fixed_sizes(tensor_type(network.inputs[name]), sizes) for name in roles}
    shapes = {name: tuple(2 if n is None else n for n in declared[name] or ()) for name in roles}
    return generate(network, roles, shapes, Style.WIDE, seed)


def _random_feeds(model: onnx.ModelProto) -> Iterator[Feeds]:
    """Twice each: every dynamic dimension at 1, all at different sizes, and all at 4."""
    dims = (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim)
    names = dict.fromkeys(dim.dim_param for dim in dims if dim.dim_param)
    for seed, (first, step) in enumerate([(1, 0), (2, 1), (4, 0)] * 2):
        yield random_feed(model, seed, {name: first + step * i for i, name in enumerate(names)})


def _with_chain(
    rule: str, registry: Registry | None, settings: dict[str, Any]
) -> tuple[Registry, dict[str, Any]]:
    registry = registry or load_plugins()
    owners = [p.name for p in registry.passes.values() if any(r.name == rule for r in p.rules)]
    assert owners or "chain" in settings, f"no pass has a rule called {rule!r}"
    if "lower" in owners:  # a form is applied whether or not it is faster here
        settings = {"options": {"lower": {"forms": [rule]}}, **settings}
    return registry, {"chain": tuple(dict.fromkeys(["fold", *owners])), **settings}


def _structure(proto: onnx.ModelProto) -> Any:
    """The model as expressions, free of inner names, node order and operand order."""
    model = ir.serde.deserialize_model(proto)

    def tensor_text(tensor: ir.TensorProtocol) -> str:
        array = tensor.numpy()
        rounded = [f"{x:.5g}" for x in array.flat] if array.dtype.kind == "f" else array.tolist()
        return f"{tensor.dtype}{array.shape}{rounded}"

    def graph_text(graph: ir.Graph, depth: int) -> str:
        texts.update({value: f"input {depth}.{i}" for i, value in enumerate(graph.inputs)})
        work = [node for node in graph if node.op_type != "Constant"]
        for node in work:
            known = signature(node.domain, node.op_type, model.opset_imports.get(node.domain))
            attributes = [a for a in attribute_key(node, known) if isinstance(a[1], str)]
            operands = [value_text(value) for value in node.inputs]
            operands = sorted(operands) if node.op_type in COMMUTATIVE else operands
            inner = [graph_text(body, depth + 1) for body in subgraphs(node)]
            digest = hash(repr((op_name(node), attributes, operands, inner)))
            texts.update({value: f"{digest}.{i}" for i, value in enumerate(node.outputs)})
        return repr((len(work), [value_text(value) for value in graph.outputs]))

    def value_text(value: ir.Value | None) -> str:
        tensor = constant(value)
        return texts.get(value, "") if tensor is None else tensor_text(tensor)

    texts: dict[ir.Value | None, str] = {}
    return [graph_text(g, 0) for g in (model.graph, *(f.graph for f in model.functions.values()))]


def trap_names() -> list[str]:
    """The names of the trap models: one small model for each way in which optimizers go wrong."""
    return sorted(path.stem for path in TRAPS.glob("*.onnxtxt"))


def assert_conforms(
    *chain: str, traps: Sequence[str] = (), registry: Registry | None = None, **settings: Any
) -> None:
    """The passes keep the interface, metadata and answers of every trap, or of those named."""
    registry, faults = registry or load_plugins(), []
    tolerance = Settings(**settings).verify.tolerance
    for name in traps or trap_names():
        text = (TRAPS / f"{name}.onnxtxt").read_text("utf-8")
        try:
            source = parse_model(text)
            result, _ = run_passes(source, registry, chain=chain, **settings)
            _check_trap(name, source, result, tolerance)
        except Exception as error:  # whatever a pass does wrong is a finding
            lesson = text.partition("\n")[0].removeprefix("# ")
            faults.append(f"{name}: {lesson}\n    {' '.join(str(error).split())[:300]}")
    assert not faults, "\n".join(faults)


def _interface(model: onnx.ModelProto, ir_version: int) -> Any:
    weights = {tensor.name for tensor in model.graph.initializer} if ir_version < 4 else set()
    inputs = [(value.name, value.type) for value in model.graph.input if value.name not in weights]
    return inputs, [(out.name, out.type.tensor_type.elem_type) for out in model.graph.output]


def _check_trap(
    name: str, source: onnx.ModelProto, result: onnx.ModelProto, tolerance: float | None
) -> None:
    sidecar = TRAPS / f"{name}.json"
    spec = json.loads(sidecar.read_text("utf-8")) if sidecar.exists() else {}
    onnx.checker.check_model(result)
    before, after = (_interface(model, source.ir_version) for model in (source, result))
    assert after == before, "the inputs or outputs changed"
    assert all(prop in result.metadata_props for prop in source.metadata_props), "metadata was lost"
    assert result.ByteSize() <= spec.get("max_bytes", np.inf), f"grew to {result.ByteSize()} bytes"
    graphs = bodies(ir.serde.deserialize_model(result))
    counts = Counter(node.op_type for graph in graphs for node in walk(graph))
    for op_type, least in spec.get("keeps_ops", {}).items():
        assert counts[op_type] >= least, f"{op_type} was removed"
    dtypes = {value.name: value.type.tensor_type.elem_type for value in source.graph.input}
    for case in spec.get("cases", [{}]):
        feed = random_feed(source, 0, case.get("dims", {}))
        for key, values in case.get("inputs", {}).items():
            feed[key] = np.array(values, onnx.helper.tensor_dtype_to_np_dtype(dtypes[key]))
        assert_same_outputs(source, result, [feed], tolerance)
