"""Input dimensions are equal only where the graph forces it, or the user says so."""

import onnx_ir as ir
import pytest

from graphmill.engine import Settings, Shapes, optimize, size_at
from graphmill.engine.testing import parse_model
from tests.engine.served import assert_serves_alike, model_of

PAIR = "(float[batch,n,4] a, float[batch,n,4] c) => (float[?,?,?] y)"
TRIMMED = "length = Shape<start=1, end=2>(a) part = Slice(c, [0], length, [1]) y = Relu(part)"


def equal_axes(source, **arguments):
    model = ir.serde.deserialize_model(source)
    first, second = map(Shapes(model, **arguments).shape, model.graph.inputs[:2])
    return [axis for axis in (0, 1) if first[axis] == second[axis]]


def test_two_inputs_may_differ_in_a_dimension_of_one_name():
    assert_serves_alike(model_of(PAIR, TRIMMED), [(2, 3, 4), (1, 5, 4)])


def test_two_axes_of_one_input_may_differ():
    body = "s = Shape(x) turned = Gather(s, [1,0]) t = Reshape(x, turned) y = Relu(t)"
    assert_serves_alike(model_of("(float[dyn,dyn] x) => (float[?,?] y)", body), [(2, 3)])


@pytest.mark.parametrize("promise", ["n", "*", "n=length"])
def test_the_user_may_promise_that_they_are_equal(promise):
    head = PAIR.replace("n,4] c", "length,4] c") if "=" in promise else PAIR
    source = model_of(head, TRIMMED)
    result, _ = assert_serves_alike(source, [(2, 3, 4), (2, 3, 4)], equal_dims=[promise])
    assert [node.op_type for node in result.graph.node] == ["Relu"]


def test_promises_chain():
    settings = Settings(equal_dims=("c = d", "a=b", "b=c", "e"))
    assert [settings.dim_group(name) for name in "abcdef"] == [*"aaaae", None]


@pytest.mark.parametrize(
    ("body", "axes"),
    [
        ("y = Add(a, c)", []),
        ("y = Concat<axis=2>(a, c)", []),
        ("t = Transpose<perm=[0,2,1]>(a) y = MatMul(t, c)", [1]),
        ("t = Transpose<perm=[0,2,1]>(a) unused = MatMul(t, c) y = Add(a, c)", []),
        ("s = Shape(a) y = Reshape(c, s)", []),  # 2 by 3 is as many as 3 by 2
        ("p = Concat<axis=1>(a, a) q = Concat<axis=1>(c, c) y = Add(p, q)", [1]),
        (
            """p = ReduceMax<axes=[1]>(c) s = Shape<end=1>(a) t = Concat<axis=0>(s, [1,4])
            y = Reshape<allowzero=1>(p, t)""",
            [0],
        ),
    ],
)
def test_what_the_graph_forces(body, axes):
    assert equal_axes(model_of(PAIR, body)) == axes


def test_a_node_in_a_branch_forces_nothing():
    text = """g (float[n,n] a, float[n,n] c, bool flag) => (float[?,?] y) { y = If(flag) <
        then_branch = p () => (float[?,?] u) { u = MatMul(a, c) },
        else_branch = q () => (float[?,?] v) { v = Neg(a) }> }"""
    model = ir.serde.deserialize_model(parse_model(text))
    first, second = map(Shapes(model).shape, model.graph.inputs[:2])
    assert len({*first, *second}) == 4


@pytest.mark.parametrize("order", ["cache, x", "x, cache"])
@pytest.mark.parametrize("batch", ["1", "b"])
def test_an_empty_concat_operand_says_nothing_of_the_other_axes(order, batch):
    head = f"(float[{batch},past,2] cache, float[b,new,2] x) => (int64[1] y, int64[1] z)"
    body = f"""all = Concat<axis=1>({order}) y = Shape<end=1>(all) s = Shape<end=1>(cache)
        z = Sub(y, s)"""
    runs = [(1, 0, 2), (3, 2, 2)], [(1, 2, 2), (3, 0, 2)], [(1, 0, 2), (3, 0, 2)]
    assert_serves_alike(model_of(head, body), *runs)


def test_a_cache_that_is_reshaped_to_the_batch_may_have_another_when_empty():
    head = "(float[b,past] cache, float[b,new] x) => (float[?,?] y, int64[2] z)"
    body = """n = Shape<end=1>(x) p = Shape<start=1>(cache) t = Concat<axis=0>(n, p)
        r = Reshape<allowzero=1>(cache, t) y = Concat<axis=1>(r, x) z = Shape(cache)"""
    assert_serves_alike(model_of(head, body), [(1, 0), (3, 2)])


def test_a_promise_about_a_name_that_no_input_has_gives_a_warning():
    settings = Settings(equal_dims=("*", "n=bacth"), verify={"enabled": False})
    (warning,) = optimize(model_of(PAIR, TRIMMED), settings).result.passes[0].warnings
    assert "bacth" in warning and "batch" in warning


def test_the_sizes_after_many_cached_layers_are_still_quick_to_evaluate_and_print():
    layers = range(25)
    caches = ", ".join(f"float[b,p,2] k{i}" for i in layers)
    body = " ".join(
        f"""c{i} = Concat<axis=1>(k{i}, x{i}) m{i} = ReduceMax<axes=[1]>(c{i})
        x{i + 1} = Add(x{i}, m{i})"""
        for i in layers
    )
    text = f"g (float[b,s,2] x0, {caches}) => (float[b,s,2] x25) {{ {body} }}"
    model = ir.serde.deserialize_model(parse_model(text, 17))
    batch = Shapes(model).shape(model.graph.outputs[0])[0]
    assert size_at(batch, {"b": 3, "s": 2, "p": 1}) == 3 and len(str(batch)) < 1000
