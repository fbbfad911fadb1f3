"""The messages are the installed onnxruntime's own, so a change of its wording shows here."""

import numpy as np
import pytest

from graphmill.engine import open_session
from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.testing import parse_model
from graphmill.jobs.runtime_errors import in_plain_words


@pytest.mark.parametrize(
    ("header", "nodes", "plain"),
    [
        ((10, 18), "y = my.Op(x)", "the operator my:Op is unknown to onnxruntime"),
        ((10, 18), "y = Gelu(x)", "opset 18 has no operator Gelu"),
        ((99, 18), "y = Neg(x)", "the file has IR version 99"),
        ((10, 99), "y = Neg(x)", "opset 99 is newer than this onnxruntime supports"),
        ((10, 18), "b = Cast<to=16>(x)  t = Exp(b)  y = Cast<to=1>(t)", "no CPU kernel for Exp"),
        ((10, 18), "y = Gather(x, five)", "Gather node fails: the index 5 is outside the table's"),
        ((10, 18), "y = Add(x, three)", "Add node fails: its inputs have the sizes 2 and 3,"),
        (
            (10, 18),
            "y = Reshape(x, five)",
            "fails: a tensor of shape [2] cannot take the shape [5]",
        ),
        ((10, 18), "y = MatMul(x, three)", "fails: the inner sizes of the two matrices differ"),
    ],
)
def test_real_errors_are_put_in_plain_words(header, nodes, plain):
    model = parse_model(f"""<ir_version: {header[0]}, opset_import: ["": {header[1]}, "my": 1]>
        g (float[N] x) => (float[] y) <int64[1] five = {{5}}, float[3] three = {{1, 2, 3}}>
        {{ {nodes} }}""")
    with pytest.raises(Exception) as raised:
        open_session(model.SerializeToString()).run(None, {"x": np.ones(2, np.float32)})
    assert plain in in_plain_words(runtime_message(raised.value))
