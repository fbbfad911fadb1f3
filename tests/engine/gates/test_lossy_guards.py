"""Whatever a plugin's lossy pass does, the interface and what no sample ran stay as they were."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import (
    Judgement,
    Settings,
    constant,
    hookimpl,
    load_plugins,
    unreached_nodes,
    walk,
)
from graphmill.engine.build import optimize_file
from graphmill.engine.testing import scripted_target
from tests.engine.samples.stateful import (
    merged_decoder,
    save,
    seconds_by_float_weights,
    weight,
    with_weights,
)

BRANCHES = """y = If(flag) <then_branch = a () => (float[N,8] u) {{ {rare} }},
    else_branch = b () => (float[N,8] v) {{ v = MatMul(x, common) }}>"""
FUNCTION = """<ir_version: 10, opset_import: ["": 18, "my": 1]>
    g (float[N,8] x, bool flag) => (float[N,8] y) {{ y = my.Pick(x, flag, rare, common) }}
    <domain: "my", opset_import: ["": 18]> Pick (x, flag, rare, common) => (y) {{ {} }}"""
STACK = """u = MatMul(x, rare)  v = MatMul(x, common)  a = Constant<value_ints=[0]>()
    p = Unsqueeze(v, a)  q = Unsqueeze(u, a)  s = Concat<axis=0>(p, q)  """
BODIES = {
    "branch": BRANCHES.format(rare="u = MatMul(x, rare)"),
    "read only by a branch": "h = MatMul(x, rare)  " + BRANCHES.format(rare="u = Neg(h)"),
    "where": "u = MatMul(x, rare)  v = MatMul(x, common)  y = Where(flag, u, v)",
    "loop of no trips": """n = Cast<to=7>(flag)  v = MatMul(x, common)
        y = Loop(n, "", v) <body = a (int64 i, bool go, float[N,8] p)
            => (bool on, float[N,8] q) { on = Identity(go)  q = MatMul(p, rare) }>""",
    "expert with no rows": """s = Shape<end=1>(x)  m = Expand(flag, s)  r = Compress<axis=0>(x, m)
        e = MatMul(r, rare)  t = ReduceSum(e)  v = MatMul(x, common)  y = Add(v, t)""",
    "where with a constant": """u = MatMul(x, rare)  v = MatMul(x, common)
        z = Constant<value_float=0.0>()  w = Where(flag, u, z)  y = Add(v, w)""",
    "factor of zero": """u = MatMul(x, rare)  v = MatMul(x, common)
        g = Cast<to=1>(flag)  w = Mul(g, u)  y = Add(v, w)""",
    "head from a stack": STACK + "i = Cast<to=7>(flag)  y = Gather(s, i)",
    "expert with no weight": STACK
    + """k = Constant<value=bool[2,1,1] {1, 0}>()  b = Or(k, flag)  g = Cast<to=1>(b)
        w = Mul(s, g)  y = ReduceSum<keepdims=0>(w, a)""",
    "function": None,
}


def switched(kind, share_of_rare=0.0):
    rng = np.random.default_rng(0)
    text = f"g (float[N,8] x, bool flag) => (float[N,8] y) {{ {BODIES[kind]} }}"
    text = text if BODIES[kind] else FUNCTION.format(BODIES["branch"])
    model = with_weights(text, {"rare": weight(rng, 8, 8), "common": weight(rng, 8, 8)})
    flags = rng.random(64) < share_of_rare
    return model, [{"x": rng.standard_normal((1, 8), "f"), "flag": flag} for flag in flags]


def nudge(*names):
    def edit(ctx):
        for value in map(ctx.model.graph.initializers.get, names):
            value.const_value = ir.tensor(value.const_value.numpy() * np.float32(1.00001))

    return edit


def build(folder, model, samples, edit, gate=None, **settings):
    def lossy(ctx):
        edit(ctx)
        ctx.count("edit")

    @hookimpl
    def register_passes(registry):
        registry.transform("edit", lossy, once=True, phase="lossy")
        registry.gate("mine", gate or (lambda trial: Judgement(passed=True)), phases=["exact"])

    path, inputs = save(folder, model, samples)
    settings = {"chain": ["edit"], "strict": True, "verify": {"inputs": [inputs]}} | settings
    plugins = {"trial": SimpleNamespace(register_passes=register_passes)}
    registry = load_plugins(plugins | {"clock": scripted_target(seconds_by_float_weights)})
    result = optimize_file(path, folder / "out.onnx", Settings(**settings), registry)
    assert result.status == "done", result.error
    return result


def refusals(result):
    return [judgement.gate for judgement in result.gates if not judgement.passed]


@pytest.mark.parametrize("kind", BODIES)
def test_a_weight_that_no_sample_ran_may_not_change(tmp_path_factory, kind):
    def attempt(share_of_rare, *names):
        return build(tmp_path_factory.mktemp("m"), *switched(kind, share_of_rare), nudge(*names))

    assert refusals(attempt(0, "common", "rare")) == ["coverage"]
    assert attempt(0.5, "common", "rare").published == "lossy"
    careful = attempt(0, "common")
    assert careful.published == "lossy"
    assert "no held-out sample runs stay as they were" in careful.verification_reason


@pytest.mark.parametrize("kind", ["factor of zero", "head from a stack"])
@pytest.mark.parametrize("lossy", ["float16", "quantize"])
def test_our_passes_shrink_only_the_expert_that_the_samples_use(tmp_path, kind, lossy):
    rng = np.random.default_rng(0)
    text = f"g (float[N,256] x, bool flag) => (float[N,256] y) {{ {BODIES[kind]} }}"
    model = with_weights(text, {name: weight(rng, 256, 256) for name in ("rare", "common")})
    samples = [{"x": rng.standard_normal((1, 256), "f"), "flag": False} for _ in range(64)]
    result = build(
        tmp_path, model, samples, nudge(), chain=[lossy], max_loss=0.1, target="scripted"
    )
    weights = onnx.load(tmp_path / "out.onnx").graph.initializer
    is_float = [w.name for w in weights if len(w.raw_data) == 256 * 256 * 4]
    assert (result.published, is_float) == ("lossy", ["rare"])


def test_a_branch_that_no_sample_ran_may_not_lose_a_node(tmp_path):
    def drop(ctx):
        (node,) = (node for node in walk(ctx.model.graph) if node.op_type == "Neg")
        node.op_type = "Identity"

    assert refusals(build(tmp_path, *switched("read only by a branch"), drop)) == ["coverage"]


def test_a_pass_can_ask_which_nodes_it_must_leave(tmp_path):
    found = []

    def ask(ctx):
        found.extend(unreached_nodes(ctx.model, ctx.samples, ctx.target))

    build(tmp_path, *switched("read only by a branch"), ask)
    assert sorted(node.outputs[0].name for node in found) == ["h", "u"]


def test_a_fault_in_a_decoder_s_later_steps_is_seen_from_its_first_calls(tmp_path_factory):
    def reverse(ctx):
        value = ctx.model.graph.initializers["later_head"]
        value.const_value = ir.tensor(constant(value).numpy()[::-1].copy())

    def attempt(edit, **settings):
        return build(tmp_path_factory.mktemp("m"), *merged_decoder(), edit, **settings)

    assert refusals(attempt(reverse)) == ["accuracy"]
    assert attempt(nudge("later_head")).published == "lossy"
    assert refusals(attempt(nudge("later_head"), feedback={})) == ["coverage"]


def fix_batch(ctx):
    ctx.model.graph.inputs[0].shape = ir.Shape([1, 8])


def halve_output(ctx):
    graph = ctx.model.graph
    graph.append(cast := ir.node("Cast", [graph.outputs[0]], {"to": 10}))
    graph.outputs[0].name, graph.outputs[0] = "float", cast.outputs[0]
    cast.outputs[0].name, cast.outputs[0].dtype = "y", ir.DataType.FLOAT16


def rename_input(ctx):
    ctx.model.graph.inputs[0].name = "z"


@pytest.mark.parametrize("edit", [fix_batch, halve_output, rename_input])
def test_a_lossy_candidate_keeps_the_interface(tmp_path, edit):
    result = build(tmp_path, *switched("where", 0.5), edit)
    assert (refusals(result), result.published) == (["interface"], "exact")


def test_a_lossy_phase_does_not_build_on_what_a_user_s_gate_refused(tmp_path):
    model, samples = switched("where", 0.5)
    model.graph.node[-1].output[0] = "t"
    model.graph.node.append(onnx.helper.make_node("Identity", ["t"], ["y"]))
    settings = {"chain": ["fold", "edit"], "gates": ["mine"]}
    veto = Judgement(passed=False)
    result = build(tmp_path, model, samples, nudge("common"), lambda trial: veto, **settings)
    assert (refusals(result), result.published) == (["mine"], "lossy")
    assert result.operators_after["Identity"] == 1


def test_with_no_budget_no_lossy_pass_runs_and_no_sample_is_needed(tmp_path):
    result = build(tmp_path, *switched("where"), nudge("common"), max_loss=0, verify={})
    assert (result.verification, result.needs_samples, result.passes) == ("verified", None, [])
