"""Running passes over the trap models: one small model for each way in which optimizers go wrong.

`traps/NAME.json` may give `cases` (sizes in `dims`, values in `inputs`), a limit `max_bytes`,
and in `keeps_ops` the least number of nodes of an operator that must remain.
"""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine.model.graphs import bodies, walk
from graphmill.engine.passes.registry import Registry, load_plugins
from graphmill.engine.settings import Settings
from graphmill.engine.testing.assertions import (
    assert_same_outputs,
    parse_model,
    random_feed,
    run_passes,
)

TRAPS = Path(__file__).with_name("traps")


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
            _check(name, source, result, tolerance)
        except Exception as error:  # whatever a pass does wrong is a finding
            lesson = text.partition("\n")[0].removeprefix("# ")
            faults.append(f"{name}: {lesson}\n    {' '.join(str(error).split())[:300]}")
    assert not faults, "\n".join(faults)


def _interface(model: onnx.ModelProto, ir_version: int) -> Any:
    weights = {tensor.name for tensor in model.graph.initializer} if ir_version < 4 else set()
    inputs = [(value.name, value.type) for value in model.graph.input if value.name not in weights]
    return inputs, [(out.name, out.type.tensor_type.elem_type) for out in model.graph.output]


def _check(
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
