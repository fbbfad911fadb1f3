import itertools
import json

import numpy as np
import onnx_ir as ir
import pytest

from graphmill.engine import ConfigError, Settings, load_plugins, open_session, runner
from graphmill.engine.build.source import open_source
from graphmill.engine.samples.state import find_state
from graphmill.engine.testing import parse_model
from tests.engine.samples.stateful import integrator, merged_decoder, save


def dataset(folder, model, samples, **settings):
    path, inputs = save(folder, model, samples)
    settings = Settings(verify={"inputs": [inputs]}, **settings)
    with open_source(path, settings, load_plugins()) as source:
        return source.samples, runner(open_session(path))


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("h0", "hn"),
        ("c_0", "c_n"),
        ("h", "hn"),
        ("state", "stateN"),
        ("state_in", "state_out"),
        ("in_cache3", "out_cache3"),
        ("att_cache", "r_att_cache"),
        ("cached_len_0", "new_cached_len_0"),
        ("prevMemory", "nextMemory"),
        ("past.0", "present.0"),
        ("past_0", "present_0"),
        ("past_key_values.1.value", "present.1.value"),
        ("hidden", "hidden_out"),
        ("in_n_layer_k_cache", "out_n_layer_k_cache"),
        ("r1i", "r1o"),
        ("prev_sample", "next_sample"),
        ("prev_features", "features"),
    ],
)
def test_state_is_found_by_its_name(name, output):
    same = np.ones((1, 4))
    assert find_state({"x": same, name: same}, {"y": same, output: same}).links == {name: output}


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("input", "output"),
        ("input_0", "output_0"),
        ("image", "output_image"),
        ("mask", "new_mask"),
        ("sample", "out_sample"),
    ],
)
def test_an_answer_with_its_input_s_name_is_no_state(name, output):
    same = np.ones((1, 4))
    assert not find_state({"x": same, name: same}, {"y": same, output: same}).links


@pytest.mark.parametrize(
    ("signature", "body", "links"),
    [
        ("(a, b) => (c, d)", "d = Add(a, b)  c = Neg(d)", {"b": "d"}),
        ("(a, b) => (c, d)", "c = Neg(a)  d = Neg(b)", {}),
        ("(a) => (c, d)", "c = Neg(a)  d = Neg(c)", {}),
        ("(a, b) => (logits)", "logits = Add(a, b)", {}),
        ("(memory, a) => (d, c)", "d = Add(a, memory)  c = Shape(d)", {"memory": "d"}),
    ],
)
def test_state_without_names_is_found_by_shape_and_by_what_it_depends_on(signature, body, links):
    typed = signature.replace("(", "(float[1,4] ").replace(", ", ", float[1,4] ")
    typed = typed.replace("float[1,4] c", "int64[2] c") if "Shape" in body else typed
    model = parse_model(f"g {typed} {{ {body} }}")
    feeds = {value.name: np.ones((1, 4), np.float32) for value in model.graph.input}
    outputs = runner(open_session(model.SerializeToString()))(feeds)
    assert find_state(feeds, outputs, ir.from_proto(model)).links == links


def test_state_may_begin_as_one_number_that_is_broadcast():
    frame, zero = np.ones((1, 3, 4, 4)), np.zeros((1, 1, 1, 1))
    found = find_state({"x": frame, "state": zero}, {"y": frame, "next_state": frame})
    assert found.links == {"state": "next_state"}


def test_a_decoder_with_a_cache_of_fixed_size_is_told_where_to_write():
    cache = np.zeros((2, 1, 9, 4))
    feeds = {"tokens": np.array([[1, 2, 3]]), "in_cache": cache, "offset": np.array([0])}
    outputs = {"logits": np.ones((1, 3, 8)), "out_cache": cache}
    assert find_state(feeds, outputs).next_token(feeds, outputs, feeds)["offset"] == [3]


def test_the_batch_of_a_state_need_not_be_its_first_axis(tmp_path):
    text = """g (float[N,4] x, float[2,N,4] h0) => (float[3,N,4] all, float[2,N,4] hn)
        <int64[1] front = {0}> { t = Unsqueeze(x, front)  all = Concat<axis=0>(h0, t)
        s = Add(h0, t)  hn = Tanh(s) }"""
    rng = np.random.default_rng(0)
    samples = [{"x": rng.normal(size=(16, 4)), "h0": np.zeros((2, 16, 4))} for _ in range(2)]
    found, _ = dataset(tmp_path, parse_model(text), samples, batch=8)
    assert found.workloads[0].shapes == {"x": [8, 4], "h0": [2, 8, 4]}
    assert (found.count, found.shortage) == (32, None)


def test_the_user_can_name_the_state_or_deny_it(tmp_path_factory):
    def feedback(given):
        found, _ = dataset(tmp_path_factory.mktemp("m"), *integrator("text", "b"), feedback=given)
        return found.feedback

    assert (feedback(None), feedback({"text": "b"})) == ({}, {"text": "b"})
    assert not dataset(tmp_path_factory.mktemp("m"), *integrator(), feedback={})[0].feedback
    with pytest.raises(ConfigError, match="unknown output 'bb'"):
        feedback({"text": "bb"})


def test_each_model_plays_a_stream_on_its_own_state(tmp_path):
    found, run = dataset(tmp_path, *integrator())

    def leaky(feeds):
        return {name: value * np.float32(0.999) for name, value in run(feeds).items()}

    script = found.held_out.scripts[0]
    errors = [
        np.linalg.norm(new["next_state"] - old["next_state"]) / np.linalg.norm(old["next_state"])
        for (_, old), (_, new) in zip(script.play(run), script.play(leaky), strict=True)
    ]
    assert len(errors) == len(script.steps) and script.steps[-1] >= 16
    assert errors[0] == pytest.approx(0.001, rel=0.01) and errors[-1] > 10 * errors[0]


def test_a_merged_decoder_goes_on_from_a_first_call_of_one_token(tmp_path):
    found, run = dataset(tmp_path, *merged_decoder())
    calls = list(found.held_out.scripts[1].play(run))
    assert [feeds["use_cache_branch"][0] for feeds, _ in calls] == [False] + [True] * 8
    for step, ((_, before), (feeds, _)) in enumerate(itertools.pairwise(calls), 1):
        assert feeds["input_ids"].item() == before["logits"].argmax()
        assert feeds["past_key_values.0.decoder.key"].shape[2] == step
        assert feeds["past_key_values.0.encoder.key"] is calls[0][1]["present.0.encoder.key"]
    loads = {load.name: load.weight for load in found.workloads}
    assert loads.pop("token") == 32 and sum(loads.values()) == pytest.approx(1)
    assert set(loads) == {"prompt", "small prompt"}


def test_a_decoder_stops_at_the_end_token_of_its_configuration(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(96)]}))
    found, _ = dataset(tmp_path, *merged_decoder())
    assert {len(script.later) for script in found.held_out.scripts} == {1}


def test_a_later_step_that_cannot_be_derived_is_a_shortage(tmp_path):
    # `odd` must be as long as the cache, which its name does not tell.
    text = """g (int64[1,S] ids, float[1,1,P,2] past, float[T] odd)
        => (float[T] y, float[1,1,Q,2] present)
        <int64[4] size = {1, 1, 1, 2}, int64[3] axes = {0, 1, 3}> {
        new = ConstantOfShape(size)  present = Concat<axis=2>(past, new)
        flat = ReduceSum<keepdims=0>(present, axes)  s = Shape(odd)  y = Reshape(flat, s) }"""
    empty = np.zeros((1, 1, 0, 2))
    samples = [{"ids": [[n]], "past": empty, "odd": [1.0]} for n in range(64)]
    found, _ = dataset(tmp_path, parse_model(text), samples)
    assert "'present' seems to be fed back into 'past'" in found.shortage
    assert [load.name for load in found.workloads] == ["sample"]
    assert "no new token was timed" in found.notes[0]


def test_a_guess_on_which_the_source_itself_diverges_is_dropped(tmp_path):
    text = """g (float[1,4] a, float[1,4] b) => (float[1,4] c) <float k = {3}> {
        t = Add(a, b)  c = Mul(t, k) }"""
    samples = [{"a": np.full((1, 4), n), "b": np.ones((1, 4))} for n in range(64)]
    found, _ = dataset(tmp_path, parse_model(text), samples)
    assert (found.feedback, found.shortage) == ({}, None)
