"""The interface gate: callers must be able to use a candidate as they used the model before it.

That includes the output shapes that onnxruntime reports, which servers compare exactly. A session
reports more than the file declares: all the sizes that it can infer. A simpler graph lets it infer
more, and Triton then refuses the result under the source's configuration. So the functions below
the gate edit a candidate until it reports what its parent did.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import cast

import numpy as np
import onnx_ir as ir

from graphmill.engine.gates.trial import Trial
from graphmill.engine.model.load import ORIGIN, load_model, read_outline
from graphmill.engine.model.protos import fixed_sizes
from graphmill.engine.result import Judgement
from graphmill.engine.rewrite.graph_editor import GraphEditor
from graphmill.engine.runtime.faults import Mismatch, RunError
from graphmill.engine.runtime.isolation import Isolated
from graphmill.engine.runtime.sessions import open_session, output_shapes
from graphmill.engine.shapes.inference import Shapes
from graphmill.engine.verify.interface import check_interface
from graphmill.engine.verify.network import Network

DYNAMIC = -1
Reported = Mapping[str, Sequence[int]]
"""Sizes by output name. They are empty for a scalar, an unknown rank, and what is no tensor."""

_OLDEST_OPSET = 9
_PREFIX = "reported_shape"


def judge_interface(trial: Trial) -> Judgement:
    """Refuse other names, order, types or defaults, and a dynamic dimension that became fixed."""
    if trial._shape_change:
        return Judgement(passed=False, reason=trial._shape_change)
    before = Network(read_outline(trial.baseline))
    after = Network(read_outline(trial.candidate), like=before)
    try:
        check_interface(before, after, {})
    except Mismatch as mismatch:
        return Judgement(passed=False, reason=mismatch.reason)
    for name, declared in before.outputs.items():
        if (old := fixed_sizes(declared)) is not None and old != fixed_sizes(after.outputs[name]):
            return Judgement(passed=False, reason=f"output {name!r} is declared with another shape")
    return Judgement(passed=True)


def reported_shapes(model: Path, libraries: Sequence[str] = ()) -> Reported:
    """What a server's session says of the outputs, or nothing if onnxruntime cannot load it."""
    with closing(Isolated(_ask_session)) as ask, suppress(RunError):
        return dict(ask(model, libraries))
    return {}


def _ask_session(model: Path, libraries: Sequence[str]) -> Reported:
    try:
        session = open_session(model, 1, libraries, "optimized", repacks=False)
    except MemoryError:
        raise
    except Exception:  # its exceptions share no narrower base, and verification reports them
        return {}
    return output_shapes(session)


def changed_shapes(before: Reported, after: Reported) -> dict[str, str]:
    """Say, by name, which outputs are reported differently. A shape that was unknown may change."""
    return {
        name: f"onnxruntime reports the output {name!r} as {after[name]}, and the source's as {old}"
        for name, old in before.items()
        if old and after.get(name, old) != old
    }


def keep_reported_shapes(model: ir.Model, parent: Path, before: Reported, after: Reported) -> bool:
    """Make a model that reports `after` report what its parent does. Return whether it changed."""
    changed = changed_shapes(before, after)
    outputs = [v for v in dict.fromkeys(model.graph.outputs) if v.name in changed]
    if not (outputs := [value for value in outputs if not value.is_graph_input()]):
        return False
    earlier = load_model(parent)
    shapes, theirs = (Shapes(model), Shapes(earlier)), {v.name: v for v in earlier.graph.outputs}
    for value in outputs:
        name = str(value.name)
        wanted, now = before[name], after[name]
        unknown = [None] * len(wanted)
        declared = theirs[name].shape or unknown
        # The parent's sizes may be easier to prove than those behind a fused operator.
        proofs = [s.shape(v) or unknown for s, v in zip(shapes, (value, theirs[name]), strict=True)]
        if {len(now) or len(wanted), *map(len, proofs), len(declared)} != {len(wanted)}:
            continue  # another rank is a fault, for the interface gate to report
        # Exporters leave false sizes behind. One is declared again only if the parent declared it.
        unproved = [
            at for at, n in enumerate(wanted) if n not in (DYNAMIC, proofs[0][at], proofs[1][at])
        ]
        inferred = [at for at in unproved if declared[at] != wanted[at]]
        infers_more = any(new not in (old, DYNAMIC) for old, new in zip(wanted, now, strict=False))
        if inferred:
            value = _suggest_sizes(model, value, wanted)
        elif infers_more or (unproved and value.uses()):  # a reader would believe a false size
            value = _hide_sizes(model, value, len(wanted))
        names = [None if isinstance(dim, int) else dim for dim in declared]
        value.shape = ir.Shape(
            [names[at] if n == DYNAMIC or at in inferred else n for at, n in enumerate(wanted)]
        )
    return True


def _hide_sizes(model: ir.Model, output: ir.Value, rank: int) -> ir.Value:
    """Put a copy in the output's place, of which onnxruntime can infer only the rank.

    A Reshape to zeros keeps every size. Its zeros are a product with an input's size, because
    constant ones would be seen through.
    """
    if _is_made_by_our(output, "Reshape"):
        return output
    out, inputs = GraphEditor(model, _PREFIX), model.graph.inputs
    model.opset_imports.setdefault("", _OLDEST_OPSET)
    fed = (v for v in inputs if isinstance(v.type, ir.TensorType) and not v.is_initializer())
    zeros = out.constant(np.zeros(rank, np.int64), "zeros")
    copy = out.op("Reshape", output, out.op("Mul", out.op("Size", next(fed, output)), zeros))
    return _replace_output(out, output, copy)


def _suggest_sizes(model: ir.Model, output: ir.Value, sizes: Sequence[int]) -> ir.Value:
    """Have onnxruntime infer sizes that the output must not declare, from a value before it."""
    if not _is_made_by_our(output, "Identity"):
        hidden, out = _hide_sizes(model, output, len(sizes)), GraphEditor(model, _PREFIX)
        output = _replace_output(out, hidden, out.op("Identity", hidden))
    (copied,) = cast(ir.Node, output.producer()).inputs
    assert copied and copied.name
    copied.type, copied.shape = output.type, ir.Shape([None if n == DYNAMIC else n for n in sizes])
    model.meta[ORIGIN].described.add(copied.name)
    return output


def _is_made_by_our(value: ir.Value, operator: str) -> bool:
    """An earlier phase has added it, and a plan that names the graph's nodes must stay true."""
    node = value.producer()
    return node is not None and (node.name or "").startswith(f"{_PREFIX}/{operator}")


def _replace_output(out: GraphEditor, old: ir.Value, new: ir.Value) -> ir.Value:
    graph = out.model.graph
    graph.extend(out.take())
    name, old.name = old.name, out.name(str(old.name))
    new.name, new.type, new.doc_string = name, old.type, old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.shape = old.shape if old.is_initializer() else None
    graph.outputs[:] = [new if value is old else value for value in graph.outputs]
    return new
