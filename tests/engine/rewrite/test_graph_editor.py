import numpy as np
import onnx_ir as ir
import pytest

from graphmill.engine import GraphEditor, expose, open_session, walk

NESTED = """g (float[N] x, bool c, int64 n) => (float[N] y) {
    y = If(c) <
        then_branch = a () => (float[N] t) {
            t = Loop(n, , x) <body = b (int64 i, bool go, float[N] v) => (bool on, float[N] w) {
                on = Identity(go)
                w = Add(v, v)
            }>
        },
        else_branch = e () => (float[N] u) { u = Neg(x) }>
}"""


def parse(text):
    return ir.from_onnx_text('<ir_version: 9, opset_import: ["": 18]>' + text)


def exposed(op_type, x, c, n=0, **flags):
    model = parse(NESTED)
    node = next(node for node in walk(model.graph) if node.op_type == op_type)
    names = expose(model, [(node, node.outputs[0])], **flags)
    session = open_session(ir.to_proto(model).SerializeToString())
    return session.run(names, {"x": np.float32(x), "c": np.array(c), "n": np.array(n)})[0].tolist()


def test_a_value_in_a_branch_is_empty_unless_the_branch_is_taken():
    assert exposed("Neg", [1, -3], False) == [-1, 3]
    assert exposed("Neg", [1, -3], True) == []


def test_a_peak_covers_all_turns_of_a_loop_and_tells_whether_any_ran():
    assert exposed("Add", [1, -3], True, 3, peaks=True) == 24
    assert exposed("Add", [], True, 3, peaks=True) == 0
    assert exposed("Add", [1, -3], True, 0, peaks=True) == -np.inf
    assert exposed("Add", [1, -3], False, 3, peaks=True) == -np.inf
    with pytest.raises(ValueError, match="inside Loop"):
        exposed("Add", [1], True)


def test_a_replacement_keeps_the_names_and_leaves_nothing_unread():
    model = parse("""g (float[N] x) => (float[N] y) <float w = {2}> {
        t = Neg(w)
        [scale] y = Mul(x, t)
    }""")
    out, old = GraphEditor(model, "mine"), model.graph[-1]
    new = out.op("Div", old.inputs[0], out.constant(np.float32(-0.5), "divisor"))
    out.insert_before(old)
    out.replace(old.outputs[0], new)
    assert len({node.name for node in model.graph}) == len(model.graph)
    out.remove_unread(old.outputs)
    assert [(node.name, node.op_type) for node in model.graph] == [("scale", "Div")]
    assert [*model.graph.initializers] == ["mine/divisor"]
    assert [(value.name, value.dtype) for value in model.graph.outputs] == [("y", 1)]


def test_a_constant_that_was_removed_is_made_again():
    out = GraphEditor(model := parse(NESTED), "edit")
    out.remove_unread([out.constant(np.float32(2), "two")])
    assert not model.graph.initializers
    again = out.constant(np.float32(2), "two")
    assert [*model.graph.initializers.values()] == [again]
