"""Keeps the output shapes that onnxruntime reports for a model, which servers compare exactly.

A session reports more than the file declares: all the sizes that it can infer. A simpler graph
lets it infer more, and Triton then refuses the result under the source's configuration.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphmill.engine.rewrite.graph_editor import GraphEditor
from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.isolation import Isolated
from graphmill.engine.runtime.sessions import open_session
from graphmill.engine.shapes.inference import Shapes

DYNAMIC = -1
Reported = Mapping[str, Sequence[int]]
"""Sizes by output name. They are empty for a scalar, an unknown rank, and what is no tensor."""

_OLDEST_OPSET = 9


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
    return {
        output.name: [size if isinstance(size, int) else DYNAMIC for size in output.shape]
        for output in session.get_outputs()
    }


def changed_shapes(before: Reported, after: Reported) -> dict[str, str]:
    """Say, by name, which outputs are reported differently. A shape that was unknown may change."""
    return {
        name: f"onnxruntime reports the output {name!r} as {after[name]}, and the source's as {old}"
        for name, old in before.items()
        if old and after.get(name, old) != old
    }


def keep_reported_shapes(model: ir.Model, before: Reported, after: Reported) -> bool:
    """Make a model that reports `after` report `before`, and return whether it was edited."""
    changed = changed_shapes(before, after)
    shapes = Shapes(model) if changed else None
    outputs = [v for v in dict.fromkeys(model.graph.outputs) if v.name in changed]
    outputs = [value for value in outputs if not value.is_graph_input()]
    for value in outputs:
        assert shapes and value.name
        wanted, now, proved = before[value.name], after[value.name], shapes.shape(value)
        names = value.shape if value.shape is not None and len(value.shape) == len(wanted) else None
        if any(len(sizes) not in (0, len(wanted)) for sizes in (now, proved or ())):
            continue  # another rank is a fault, for the interface gate to report
        infers_more = any(new not in (old, DYNAMIC) for old, new in zip(wanted, now, strict=False))
        # onnxruntime believes a declared size, so no node may read one that could be false.
        is_proved = proved and all(s in (DYNAMIC, p) for s, p in zip(wanted, proved, strict=True))
        if infers_more or (value.uses() and not is_proved):
            value = _hide_sizes(model, value, len(wanted))
        declared = [None if isinstance(dim, int) else dim for dim in names or [None] * len(wanted)]
        pairs = zip(wanted, declared, strict=True)
        value.shape = ir.Shape([name if size == DYNAMIC else size for size, name in pairs])
    return bool(outputs)


def _hide_sizes(model: ir.Model, output: ir.Value, rank: int) -> ir.Value:
    """Put a copy in the output's place, of which onnxruntime can infer only the rank.

    A Reshape to zeros keeps every size. Its zeros are a product with an input's size, because
    constant ones would be seen through.
    """
    graph, out = model.graph, GraphEditor(model, "hide_sizes")
    model.opset_imports.setdefault("", _OLDEST_OPSET)
    fed = (v for v in graph.inputs if isinstance(v.type, ir.TensorType) and not v.is_initializer())
    zeros = out.constant(np.zeros(rank, np.int64), "zeros")
    copy = out.op("Reshape", output, out.op("Mul", out.op("Size", next(fed, output)), zeros))
    graph.extend(out.take())
    name, output.name = output.name, out.name("output")
    copy.name, copy.type, copy.doc_string = name, output.type, output.doc_string
    copy.metadata_props.update(output.metadata_props)
    output.shape = output.shape if output.is_initializer() else None
    graph.outputs[:] = [copy if value is output else value for value in graph.outputs]
    return copy
