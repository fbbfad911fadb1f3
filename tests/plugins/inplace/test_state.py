"""State that stays in one buffer: the proof, the rewrite of caches, and the Stepper."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import ModelError, Settings, open_session, optimize, runner
from graphmill.engine.testing import parse_model
from graphmill.plugins.inplace import CacheFull, Stepper
from graphmill.plugins.inplace.kernels import TARGETS
from graphmill.plugins.inplace.state import sharing, trial
from graphmill.plugins.inplace.state.safety import why_unsafe
from tests.engine.samples.stateful import weight, with_weights

REPEATED = """wide = Unsqueeze({0}, two)  many = Expand(wide, twice)  {1} = Reshape(many, four)"""
FORMS = {
    "added mask": """kt = Transpose<perm=[0,1,3,2]>(keys)  s = MatMul(q, kt)  scaled = Mul(s, scale)
        bias = Where(shows, zero, lowest)  masked = Add(scaled, bias)
        p = Softmax<axis=-1>(masked)  heads = MatMul(p, values)""",
    "filled scores, guarded": """qs = Mul(q, scale)  kt = Transpose<perm=[0,1,3,2]>(keys)
        s = MatMul(qs, kt)  masked = Where(shows, s, minus_infinity)  p = Softmax<axis=3>(masked)
        odd = IsNaN(p)  safe = Where(odd, zero, p)  heads = MatMul(safe, values)""",
    "operator": "heads = Attention(q, keys, values, shows)",
}


def decoder(form, is_causal=True):
    """One layer with four heads of size 8, which share two of keys and values."""
    rng = np.random.default_rng(0)
    cache = "float[B,2,{},8]"
    repeats = "\n".join(
        REPEATED.format(f"present_{name}", f"{name}s").replace("wide", f"wide_{name}")
        .replace("many", f"many_{name}")
        for name in ("key", "value")
    )  # fmt: skip
    text = f"""<ir_version: 10, opset_import: ["": {23 if form == "operator" else 18}]>
    g (int64[B,S] input_ids, int64[B,T] attention_mask,
       {cache.format("P")} past_key, {cache.format("P")} past_value)
    => (float[B,S,40] logits, {cache.format("Q")} present_key, {cache.format("Q")} present_value)
    <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[2] middle = {{1, 2}}, int64 i0 = {{0}},
     int64 i1 = {{1}}, int64 i2 = {{2}}, int64[1] start = {{0}}, int64[4] split = {{0, 0, -1, 8}},
     int64[5] twice = {{1, 1, 2, 1, 1}}, int64[4] four = {{0, 4, -1, 8}},
     int64[3] join = {{0, 0, 32}},
     int64[4] split_q = {{0, 0, 4, 8}}, int64[4] split_kv = {{0, 0, 2, 8}},
     float scale = {{0.35355339}}, float zero = {{0}}, float lowest = {{-3.4028235e38}}> {{
        ps = Shape(past_key)  cached = Gather(ps, i2)
        ts = Shape(input_ids)  new = Gather(ts, i1)  total = Add(cached, new)
        places = Range(cached, total, i1)  all = Range(i0, total, i1)
        e = Gather(table, input_ids)  at = Gather(positions, places)  x = Add(e, at)
        q0 = MatMul(x, wq)  q1 = Reshape(q0, split_q)  q = Transpose<perm=[0,2,1,3]>(q1)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, split_kv)  k = Transpose<perm=[0,2,1,3]>(k1)
        v0 = MatMul(x, wv)  v1 = Reshape(v0, split_kv)  v = Transpose<perm=[0,2,1,3]>(v1)
        present_key = Concat<axis=2>(past_key, k)  present_value = Concat<axis=2>(past_value, v)
        {repeats}
        length = Shape<start=2, end=3>(present_key)
        cut = Slice(attention_mask, start, length, one)  real = Cast<to=9>(cut)
        column = Unsqueeze(places, one)  limit = Add(column, ahead)  early = LessOrEqual(all, limit)
        rows = Unsqueeze(real, middle)  shows = And(rows, early)
        {FORMS[form]}
        back = Transpose<perm=[0,2,1,3]>(heads)  joined = Reshape(back, join)
        logits = MatMul(joined, head) }}"""
    sizes = {"table": (40, 32), "positions": (512, 32), "wq": (32, 32), "head": (32, 40)}
    weights = {name: weight(rng, *size, 3) for name, size in sizes.items()}
    weights |= {"wk": weight(rng, 32, 16), "wv": weight(rng, 32, 16)}
    weights["ahead"] = np.int64(0 if is_causal else 999)
    if "minus_infinity" in FORMS[form]:
        weights["minus_infinity"] = np.float32(-np.inf)
    return with_weights(text, weights)


@pytest.fixture
def unmeasured(monkeypatch):
    monkeypatch.setattr(trial.StateTrial, "costs", lambda self: [])


def in_place(model, folder, tokens=24, **settings):
    settings = Settings(options={"inplace": {"cache": tokens}}, strict=True, **settings)
    done = optimize(model, settings, output=folder / "out.onnx")
    assert done.result.verification == "verified"
    return done, json.loads((folder / "out.memory.json").read_text())["aliases"]


@pytest.mark.parametrize(
    ("form", "is_causal", "chain"),
    [
        *((form, True, "fold,patterns") for form in FORMS),
        ("added mask", False, "fold"),
    ],
)
def test_a_padded_batch_gets_the_source_s_answers_bound_or_not(
    tmp_path, unmeasured, form, is_causal, chain
):
    source = decoder(form, is_causal)
    done, aliases = in_place(source, tmp_path, chain=chain)
    assert [(a["kind"], a["refused"]) for a in aliases] == [("growing", None)] * 2
    runs = [runner(open_session(m)) for m in (source.SerializeToString(), done.model)]
    stepper, rng = Stepper(done.model), np.random.default_rng(1)
    caches = dict.fromkeys(["past_key", "past_value"], np.zeros((3, 2, 0, 8), "f"))
    mask = np.zeros((3, 0), int)
    for count in (4, 1, 1, 3, 1, 1):
        new = np.ones((3, count), int)
        new[1, : 0 if mask.size else 2] = 0
        mask, ids = np.concatenate([mask, new], 1), rng.integers(40, size=(3, count))
        want, unbound = (run({"input_ids": ids, "attention_mask": mask, **caches}) for run in runs)
        for name, value in want.items():
            np.testing.assert_allclose(unbound[name], value, atol=1e-4)
        bound = stepper.step({"input_ids": ids, "attention_mask": new})
        np.testing.assert_allclose(bound["logits"], want["logits"], atol=1e-4)
        caches = {name: want[name.replace("past", "present")] for name in caches}
    assert stepper.length == 11 and [*bound] == ["logits"]


def test_a_full_cache_is_an_error_that_loses_nothing_and_the_cost_is_reported(tmp_path):
    done, _ = in_place(decoder("added mask"), tmp_path, tokens=4)
    stepper, ids = Stepper(done.model), np.array([[1, 2, 3, 4]])
    whole = stepper.step({"input_ids": ids})["logits"]
    stepper.reset()
    stepper.step({"input_ids": ids[:, :3]})
    with pytest.raises(CacheFull, match="holds 4 tokens, and this step needs 5"):
        stepper.step({"input_ids": ids[:, :2]})
    last = stepper.step({"input_ids": ids[:, 3:]})["logits"]
    np.testing.assert_allclose(last, whole[:, 3:], atol=1e-4)
    (cost,) = done.result.passes[-1].details["token_costs"]
    assert cost["cached_tokens"] == 1 and cost["ms_in_place"] > 0 and "peak_bytes_before" in cost


def test_a_rewrite_that_is_wrong_in_use_fails_the_model(tmp_path, monkeypatch):
    find = sharing.find_layer

    def misread(*arguments):
        layer = find(*arguments)
        layer.scale *= 2
        return layer

    monkeypatch.setattr(sharing, "find_layer", misread)
    with pytest.raises(ModelError, match="'logits' differs in step 2"):
        in_place(decoder("added mask"), tmp_path, verify={"enabled": False})


def test_a_cache_that_something_else_reads_is_left_alone_with_the_reason(tmp_path):
    model = decoder("added mask")
    model.graph.node.append(onnx.helper.make_node("ReduceSum", ["past_key"], ["sum"], keepdims=0))
    model.graph.output.append(onnx.helper.make_tensor_value_info("sum", 1, []))
    done, aliases = in_place(model, tmp_path)
    assert {alias["refused"] for alias in aliases} == {
        "'past_key' is also read outside its attention"
    }
    assert Stepper(done.model).step({"input_ids": [[1, 2]]})["logits"].shape == (1, 2, 40)


@pytest.mark.parametrize("target", ["standard", "onnxruntime==1.20"])
def test_a_target_that_lacks_the_operator_keeps_its_caches(tmp_path, target):
    done, _ = in_place(decoder("added mask"), tmp_path, target=target)
    assert "If" not in done.result.operators_after
    assert f"copied, because the target {target} is not" in done.result.passes[-1].warnings[0]


GENERATE = """
import json, sys, numpy as np, onnxruntime_genai as og
model = og.Model(sys.argv[1])
generator = og.Generator(model, og.GeneratorParams(model))
generator.append_tokens(np.array([1, 2, 3], np.int32))
while not generator.is_done():
    generator.generate_next_token()
print(json.dumps(generator.get_sequence(0).tolist()))
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("onnxruntime_genai"), reason="needs onnxruntime-genai")
def test_onnxruntime_genai_generates_the_stepper_s_tokens(tmp_path, unmeasured):
    model = ir.from_proto(decoder("added mask"))
    for value in (*model.graph.inputs[2:], *model.graph.outputs[1:]):
        value.name = value.name.replace("_", ".0.")
    ir.save(model, tmp_path / "in.onnx")
    (tmp_path / "config.json").write_text('{"eos_token_id": 39}')
    settings = Settings(options={"inplace": {"cache": 24, "genai": True}}, strict=True)
    stepper = Stepper(optimize(tmp_path / "in.onnx", settings, output=tmp_path / "out.onnx").model)
    command = [sys.executable, "-c", GENERATE, tmp_path / "out.genai"]
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    tokens = json.loads(subprocess.check_output(command, env=environment))
    logits = stepper.step({"input_ids": [tokens[:-1]]})["logits"]
    assert len(tokens) > 8 and logits[0, 2:].argmax(-1).tolist() == tokens[3:]


STREAMS = {
    "a = MatMul(x, w)  next_state = Add(state, a)  y = Tanh(next_state)": None,
    "a = MatMul(state, w)  y = Tanh(a)  next_state = Add(y, x)": None,
    "y = MatMul(state, w)  next_state = Add(state, x)": "may read the input after",
    "v = Identity(state)  y = Neg(v)  next_state = Relu(x)": "may read the input after",
    "a = MatMul(state, w)  next_state = Add(a, x)  y = Neg(next_state)": "may be fused",
    "next_state = MatMul(state, w)  y = Add(next_state, x)": "while it writes",
    "a = MatMul(state, w)  next_state = Identity(a)  y = Add(next_state, x)": "while it writes",
    "y = Identity(state)  next_state = Neg(x)": "also another output",
}


def stream(body):
    t = "float[N,64]"
    text = f"g ({t} x, {t} state) => ({t} y, {t} next_state) {{ {body} }}"
    return with_weights(text, {"w": weight(np.random.default_rng(0), 64, 64)})


@pytest.mark.parametrize("body", STREAMS)
def test_state_of_a_fixed_size_shares_its_buffer_only_where_no_order_can_spoil_it(body):
    graph = ir.from_proto(stream(body)).graph
    why = why_unsafe(graph.inputs[1], graph.outputs[1], TARGETS["onnxruntime"])
    assert STREAMS[body] in why if STREAMS[body] else why is None


@pytest.mark.parametrize("body", [*STREAMS][::4])
def test_a_stream_runs_through_the_stepper_whether_or_not_its_buffer_is_shared(tmp_path, body):
    done = optimize(stream(body), Settings(chain=["inplace"]), output=tmp_path / "out.onnx")
    (alias,) = json.loads((tmp_path / "out.memory.json").read_text())["aliases"]
    assert bool(alias["refused"]) == bool(STREAMS[body])
    run, stepper = runner(open_session(stream(body).SerializeToString())), Stepper(done.model)
    want = {"next_state": np.zeros((2, 64), "f")}
    for x in np.random.default_rng(0).standard_normal((20, 2, 64), "f"):
        want = run({"x": x, "state": want["next_state"]})
        np.testing.assert_allclose(stepper.step({"x": x})["y"], want["y"], atol=1e-4)


def test_the_stepper_finds_the_batch_of_a_model_whose_sequence_comes_first(tmp_path):
    text = """g (float[T,N,2] x, float[1,N,3] h0) => (float[T,1,N,3] y, float[1,N,3] hn) {
        y, hn = RNN<hidden_size=3>(x, w, r, "", "", h0) }"""
    rng = np.random.default_rng(0)
    source = with_weights(text, {"w": weight(rng, 3, 2)[None], "r": weight(rng, 3, 3)[None]})
    done = optimize(source, Settings(chain=["inplace"]), output=tmp_path / "out.onnx")
    stepper, x = Stepper(done.model), rng.standard_normal((10, 2, 2), "f")
    run = runner(open_session(source.SerializeToString()))
    whole = run({"x": x, "h0": np.zeros((1, 2, 3), "f")})["y"]
    halves = [stepper.step({"x": half})["y"] for half in np.split(x, 2)]
    np.testing.assert_allclose(np.concatenate(halves), whole, atol=1e-5)


def test_a_stream_may_keep_a_growing_history_beside_its_fixed_state(tmp_path):
    text = """g (float[1,2] x, float[1,2] state, float[1,T] history)
        => (float[1,2] next_state, float[1,U] next_history) {
        next_state = Add(state, x)  next_history = Concat<axis=1>(history, x) }"""
    optimize(
        parse_model(text), Settings(chain=["inplace"], strict=True), output=tmp_path / "o.onnx"
    )
    aliases = json.loads((tmp_path / "o.memory.json").read_text())["aliases"]
    assert [(a["kind"], not a["refused"]) for a in aliases] == [("fixed", True), ("growing", False)]


def test_an_alias_that_fails_in_use_is_refused_though_it_was_proved(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "why_unsafe", lambda *_: None)
    body = "next_state = MatMul(state, w)  y = Add(next_state, x)"
    optimize(stream(body), Settings(chain=["inplace"]), output=tmp_path / "out.onnx")
    (alias,) = json.loads((tmp_path / "out.memory.json").read_text())["aliases"]
    assert "with shared buffers" in alias["refused"]


def test_a_model_that_names_no_state_is_refused(tmp_path):
    onnx.save(parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    with pytest.raises(ModelError, match=r"m\.onnx names no state"):
        Stepper(tmp_path / "m.onnx")
