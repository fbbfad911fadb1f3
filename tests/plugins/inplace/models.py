"""Models and plans for the tests of the inplace plugin."""

import random

import onnx_ir as ir

from graphmill.engine import Settings, load_plugins, open_session, sample_inputs
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.testing import parse_model
from graphmill.plugins.inplace.execute import run_in_arena

REGISTRY = load_plugins()


def planned(text, opset=18, **options):
    """The context after the pass, and its plan."""
    settings = Settings(chain=("inplace",), options={"inplace": options}, strict=True)
    source = parse_model(text, opset)
    ctx = run_chain(lambda: ir.serde.deserialize_model(source), settings, REGISTRY).context
    return ctx, ctx.results["inplace"]


def by_output(entries):
    return {entry.outputs[0]: entry for entry in entries}


def assert_runs_exactly(text, ctx, plan, opset=18, **given):
    """Inside the arena, the model gives the bits of an ordinary onnxruntime session."""
    feeds = sample_inputs(ctx.model, ctx.settings, plan.dims) | given
    wanted = open_session(parse_model(text, opset).SerializeToString()).run(None, feeds)
    for want, got in zip(wanted, run_in_arena(ctx.model, plan, feeds), strict=True):
        assert (got.shape, got.tobytes()) == (want.shape, want.tobytes())


def random_graph(seed, nodes, control_flow=False):
    """Branches that widen, narrow, share and rejoin, on tensors of shape [k, 4]."""
    rng = random.Random(seed)
    rows = {"x": 2}

    def grow(scope, prefix, count, depth):
        lines = []
        for index in range(count):
            a, out = rng.choice(scope[-4:]), f"{prefix}{index}"
            b = rng.choice([name for name in scope if rows[name] == rows[a]])
            other = rng.choice(scope)
            choices = [
                (f"Tanh({a})", rows[a]),
                (f"Softmax({a})", rows[a]),
                (f"Sub({b}, {a})", rows[a]),
                (f"Identity({a})", rows[a]),
                (f"Flatten({other})", rows[other]),
                (f"Concat<axis = 0>({a}, {other})", rows[a] + rows[other]),
                (f"ReduceMax({a}, first)", 1),
            ]
            call, rows[out] = rng.choice(choices)
            if depth and rng.random() < 0.3:
                call, rows[out] = nested(scope, out, a, b, depth - 1), rows[a]
                out_list = f"{out}, {out}_" if call.startswith("Loop") else out
                lines.append(f"{out_list} = {call}")
            else:
                lines.append(f"{out} = {call}")
            scope.append(out)
        return "\n".join(lines)

    def body(scope, prefix, like, results, depth):
        text = grow(scope, prefix, 3, depth)
        for result in results:
            source = rng.choice([name for name in scope if rows[name] == rows[like]][-3:])
            text += f"\n{result} = {rng.choice(['Identity', 'Neg'])}({source})"
        return text

    def nested(scope, out, a, b, depth):
        if rng.random() < 0.5:
            then, other = (
                f"g () => (float[?, 4] {p}r) {{ {body([*scope], p, a, [p + 'r'], depth)} }}"
                for p in (f"{out}t", f"{out}e")
            )
            return f"If({rng.choice(['yes', 'no'])}) <then_branch = {then}, else_branch = {other}>"
        p = f"{out}l"
        rows[f"{p}u"] = rows[f"{p}v"] = rows[a]
        text = body([*scope, f"{p}u", f"{p}v"], p, a, [f"{p}r", f"{p}s"], depth)
        return f"""Loop(trips, yes, {a}, {b}) <body = g
            (int64 {p}i, bool {p}c, float[?, 4] {p}u, float[?, 4] {p}v)
            => (bool {p}d, float[?, 4] {p}r, float[?, 4] {p}s) {{
                {p}d = Identity({p}c) {text} }}>"""

    scope = ["x"]
    text = grow(scope, "t", nodes, 2 * control_flow)
    outputs = ", ".join(f"float[?, 4] {name}" for name in {scope[-1]: 0, rng.choice(scope[1:]): 0})
    constants = "int64[1] first = {0}, int64 trips = {3}, bool yes = {1}, bool no = {0}"
    return f"g (float[2, 4] x) => ({outputs}) <{constants}> {{ {text} }}"
