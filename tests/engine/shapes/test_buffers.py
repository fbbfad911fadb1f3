"""Dimensions of one name may broadcast, and onnxruntime must not then share too small a buffer."""

import numpy as np
import pytest

from graphmill.engine import Settings, open_session, optimize
from tests.engine.served import feed, model_of

HEAD = "(float[n,4] x, float[n,2,2] z) => (float[?,2,2] y)"
SPLIT = "n = Shape<end=1>(x) m = Abs(n) t = Concat<axis=0>(m, [2,2]) r = Reshape(x, t)"


def optimized(body):
    source = model_of(HEAD, f"{SPLIT} {body}")
    result = optimize(source, Settings(verify={"enabled": False})).model
    assert "Shape" not in {node.op_type for node in result.graph.node}
    return source, result


@pytest.mark.parametrize("mode", ["literal", "optimized"])
@pytest.mark.parametrize("sizes", [(1, 3), (3, 1), (2, 2)])
def test_a_value_that_is_broadcast_does_not_pass_its_buffer_to_a_larger_one(mode, sizes):
    source, result = optimized("a = Sin(r) b = Cos(a) c = Add(b, z) d = Sin(c) y = Cos(d)")
    feeds = feed(source, [(sizes[0], 4), (sizes[1], 2, 2)])
    old, new = (open_session(model.SerializeToString(), mode=mode) for model in (source, result))
    np.testing.assert_allclose(new.run(None, feeds), old.run(None, feeds), rtol=1e-6)


def test_names_stay_where_no_larger_value_comes_later():
    _, result = optimized("a = Sin(r) b = Cos(a) y = Add(b, z)")
    assert not result.graph.value_info
