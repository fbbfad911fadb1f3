"""ONNX's own examples of each operator that has a rule, split in every way that it offers."""

import warnings

import numpy as np
import onnx
import pytest

from graphmill.plugins.layout.executor import run_ranks
from graphmill.plugins.layout.rules import FACTORS
from graphmill.plugins.reshard.layouts import Mesh
from tests.plugins.layout import rig

pytestmark = pytest.mark.slow


def examples():
    """Each with all inputs but the first as weights, so that axes and shapes are known."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        model, (inputs, _) = onnx.ModelProto(), case.data_sets[0]
        model.CopyFrom(case.model)
        graph = model.graph
        plain = inputs and all(isinstance(array, np.ndarray | np.generic) for array in inputs)
        if plain and len(graph.node) == 1 and graph.node[0].op_type in FACTORS:
            for info, array in zip(graph.input[1:], inputs[1:], strict=True):
                graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), info.name))
            del graph.input[1:]
            model.ir_version = min(max(model.ir_version, 4), 11)
            model.opset_import[0].version = min(model.opset_import[0].version, 24)
            yield case.name, model, {graph.input[0].name: np.asarray(inputs[0])}


def test_every_split_of_every_example():
    mesh, splits, wrong = Mesh.parse("x=2"), 0, []
    for name, model, feeds in examples():
        try:
            expected = rig.unsharded(model, feeds)
        except Exception:  # onnxruntime lacks this operator or type
            continue
        program = rig.program_for(model, {})
        ((op, strategies),) = rig.all_strategies(program, mesh).items()
        for strategy in strategies[1:]:
            splits += 1
            try:
                got = run_ranks(rig.ranks_for(rig.forced(program, mesh, {op: strategy})), feeds)
                for output, want in expected.items():
                    near = 2e-3 if want.dtype == np.float16 else 1e-5
                    np.testing.assert_allclose(got[output], want, near, near, strict=True)
            except Exception as error:
                wrong.append(f"{name} along {strategy.ways['x'].factor.letter}: {error!s:.200}")
    assert not wrong, "\n".join(wrong)
    assert splits > 1000
