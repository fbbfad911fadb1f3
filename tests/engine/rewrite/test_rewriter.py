from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from graphmill.engine import ModelError, hookimpl, load_plugins, op, rule, variables
from graphmill.engine.testing import assert_rewrites, assert_unchanged, parse_model, run_passes

x, y, z, alpha, inner = variables("x y z alpha inner")


def registry_of(*rules):
    @hookimpl
    def register_passes(registry):
        registry.rules("mine", rules, "Rules under test.")

    return load_plugins({"mine": SimpleNamespace(register_passes=register_passes)})


SUBTRACT = registry_of(rule("subtract", op.Add(x, op.Neg(y)), to=lambda b, x, y: b.Sub(x, y)))
HEAD = "g (float[N] a, float[N] c) => (float[N] r)"


@pytest.mark.parametrize("operands", ["a, n", "n, a"])
def test_commutative_operands_match_in_either_order(operands):
    before = f"{HEAD} {{ n = Neg(c) r = Add({operands}) }}"
    assert_rewrites("subtract", before, f"{HEAD} {{ r = Sub(a, c) }}", registry=SUBTRACT)


def test_rules_reach_subgraphs_and_their_outer_values():
    def text(top, branch):
        return f"""g (bool f, float[N] a, float[N] c) => (float[N] r) {{ {top}
            r = If(f) <then_branch = t () => (float[N] p) {{ {branch} }},
                       else_branch = e () => (float[N] q) {{ q = Abs(a) }}> }}"""

    before, after = text("n = Neg(c)", "p = Add(a, n)"), text("", "p = Sub(a, c)")
    assert_rewrites("subtract", before, after, registry=SUBTRACT)


def test_rules_reach_local_functions():
    def text(body):
        return f"""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
            {HEAD} {{ r = local.F(a, c) }}
            <domain: "local", opset_import: ["" : 18]> F (u, v) => (w) {{ {body} }}"""

    before, after = text("n = Neg(v) w = Add(u, n)"), text("w = Sub(u, v)")
    assert_rewrites("subtract", before, after, registry=SUBTRACT)


def test_an_inner_name_that_shadows_an_outer_one_does_not_capture_it():
    def text(top, step):
        return f"""g (float[2] a) => (float[2] r) <int64 n = {{2}}, bool go = {{1}}> {{ {top}
            r = Loop(n, go, a) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] o) {{
                d = And(c, c) o = Mul(a, {step}) }}> }}"""

    source = parse_model(text("copy = Identity(a)", "copy"))
    result, fired = run_passes(source)
    assert "remove-identity" in fired
    (loop,) = result.graph.node
    assert len(set(loop.attribute[0].g.node[-1].input)) == 2


def test_attributes_are_captured_with_their_defaults():
    registry = registry_of(
        rule(
            "leaky",
            op.LeakyRelu(op.LeakyRelu(x, alpha=alpha), alpha=alpha),
            to=lambda b, x, alpha: b.LeakyRelu(x, alpha=alpha * alpha),
        )
    )
    before = f"{HEAD} {{ t = LeakyRelu<alpha=0.5>(a) r = LeakyRelu<alpha=0.5>(t) }}"
    assert_rewrites(
        "leaky", before, f"{HEAD} {{ r = LeakyRelu<alpha=0.25>(a) }}", registry=registry
    )
    assert_unchanged("leaky", before.replace("<alpha=0.5>", "", 1), registry=registry)


def test_what_a_pattern_does_not_mention_must_be_at_its_default():
    registry = registry_of(rule("plain", op.Gemm(x, y), to=lambda b, x, y: b.MatMul(x, y)))
    head = "g (float[2,2] a) => (float[2,2] r)"
    after = f"{head} {{ r = MatMul(a, a) }}"
    assert_rewrites("plain", f"{head} {{ r = Gemm<alpha=1.0>(a, a) }}", after, registry=registry)
    assert_unchanged("plain", f"{head} {{ r = Gemm<transA=1>(a, a) }}", registry=registry)
    assert_unchanged("plain", f"{head} {{ r = Gemm(a, a, a) }}", registry=registry)


@rule("one-product", op.MatMul(x, y), op.MatMul(x, z))
def one_product(b, x, y, z):
    sizes = [b.shape(y)[1], b.shape(z)[1]]
    return b.make("Split", b.MatMul(x, b.Concat(y, z, axis=1)), outputs=2, axis=1, split=sizes)


SIBLINGS = "g (float[N,2] a, float[2,2] u, float[2,3] v) => (float[N,2] p, float[N,3] q)"


def test_two_roots_are_replaced_together_and_late_operands_move_up():
    assert_rewrites(
        "one-product",
        f"{SIBLINGS} {{ l = MatMul(a, u) p = Relu(l) w = Tanh(v) q = MatMul(a, w) }}",
        f"""{SIBLINGS} <int64[2] s = {{2, 3}}> {{ w = Tanh(v) j = Concat<axis=1>(u, w)
            m = MatMul(a, j) l, q = Split<axis=1>(m, s) p = Relu(l) }}""",
        registry=registry_of(one_product),
    )


def test_two_roots_stay_when_one_feeds_the_other():
    text = "g (float[2,2] a, float[2,2] u) => (float[2,2] q) { p = MatMul(a, u) q = MatMul(a, p) }"
    assert_unchanged("one-product", text, registry=registry_of(one_product))


def test_a_replacement_keeps_the_names_and_metadata():
    source = parse_model(f"{HEAD} {{ n = Neg(c) t = Add(a, n) r = Relu(t) }}")
    source.graph.node[1].name = "difference"
    source.graph.node[1].metadata_props.add(key="layer", value="3")
    node = run_passes(source, SUBTRACT, chain=("mine",))[0].graph.node[0]
    assert (node.op_type, node.name, node.output[0]) == ("Sub", "difference", "t")
    assert node.metadata_props == source.graph.node[1].metadata_props


def test_an_operator_or_type_that_the_opset_lacks_declines():
    registry = registry_of(rule("gelu", op.Relu(x), to=lambda b, x: b.Gelu(x)))
    assert_unchanged("gelu", f"{HEAD} {{ r = Relu(a) }}", registry=registry)
    integers = "g (int32[2] a) => (int32[2] r) { r = Relu(a) }"
    assert_unchanged("gelu", integers, opset=20, registry=registry)


def test_rules_that_undo_each_other_are_stopped_and_named():
    registry = registry_of(rule("swap", op.Sub(x, y), to=lambda b, x, y: b.Sub(y, x)))
    with pytest.raises(ModelError, match=r"undoing each other.*rule swap"):
        run_passes(parse_model(f"{HEAD} {{ r = Sub(a, c) }}"), registry, chain=("mine",))


def test_many_small_folds_together_stay_within_the_size_limit():
    fills = [f"f{i} = ConstantOfShape<value = float[1] {{{i + 2}}}>(s)" for i in range(60)]
    text = f"""g (float[200] a) => (float[200] r) <int64[1] s = {{200}}> {{ {" ".join(fills)}
        r = Max(a, {", ".join(f"f{i}" for i in range(60))}) }}"""
    source = parse_model(text)
    result, fired = run_passes(source, chain=("fold",))
    assert fired["fold-constants"] > 5
    assert result.ByteSize() <= source.ByteSize() + 16 * 1024


def test_a_long_chain_on_a_large_weight_is_computed_once_per_step():
    steps = " ".join(f"w{i + 1} = Add(w{i}, w{i})" for i in range(60))
    source = parse_model(f"g (float[20000] a) => (float[20000] r) {{ {steps} r = Max(a, w60) }}")
    weight = np.linspace(0, 1, 20000, dtype=np.float32)
    source.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w0"))
    (folded,) = run_passes(source)[0].graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(folded), weight * 2.0**60)
