"""Inputs that work without help, and the user's own."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import ConfigError, Settings, sample_inputs
from graphmill.engine.verify import program
from tests.engine.verify.models import build, compare, encoder


def inputs_for(model, **dims):
    return sample_inputs(ir.from_proto(model), Settings(), dims)


def test_ids_fill_their_table_and_masks_have_padding():
    feeds = inputs_for(encoder(), seq=40)
    assert (
        feeds["ids"].shape == (2, 40) and 400 < feeds["ids"].max() < 500 and feeds["ids"].min() >= 0
    )
    assert feeds["mask"][0].all() and set(feeds["mask"][1]) == {0, 1}


def test_a_mask_spans_the_cache_and_the_new_tokens():
    feeds = inputs_for(
        build("""g (float[B, S] new, float[B, P] cache, float[B, T] mask) => (float[B, T] y) {
            all = Concat <axis = 1> (cache, new)  y = Mul(all, mask) }""")
    )
    new, cache, total = (array.shape[1] for array in feeds.values())
    assert 1 < new < cache and total == new + cache


def test_lengths_fit_their_sequences():
    feeds = inputs_for(
        build("""g (float[B, T] x, int64[B] lengths) => (float[B, T] y) {
            y = ReverseSequence <batch_axis = 0, time_axis = 1> (x, lengths) }""")
    )
    assert max(feeds["lengths"]) == feeds["x"].shape[1] > min(feeds["lengths"])


def test_an_image_gets_the_channels_and_the_size_that_the_weights_need(tmp_path):
    model = build(
        """g (float[B, C, H, W] x) => (float[B, 25, 4] y) <int64[3] flat = {0, 4, -1}> {
            patches = Conv <strides = [7, 7]> (x, w)
            row = Reshape(patches, flat)
            tokens = Transpose <perm = [0, 2, 1]> (row)
            y = Add(tokens, places) }""",
        {"w": (4, 3, 7, 7), "places": (1, 25, 4)},
    )
    assert inputs_for(model)["x"].shape == (2, 3, 35, 35)
    report = compare(tmp_path, model)
    assert (report.verdict, report.reason) == (
        "verified",
        "the source ran at only one size of H, W",
    )


def test_values_are_changed_until_the_outputs_say_something(tmp_path):
    source = "g (float[N, 99] x) => (float[N, 1] y) <int64[1] a = {1}> { l = Log(x) y = ReduceSum(l, a) }"  # noqa: E501
    assert compare(tmp_path, source).verdict == "verified"
    assert compare(tmp_path, source, source.replace("Sum", "Mean")).verdict == "failed"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Sub(x, x)", "constant on every input"),
        ("a = Exp(x)  b = Neg(a)  y = Sqrt(b)", "NaN or infinite on every input"),
        ("s = Constant <value_ints = [77]> ()  y = Reshape(x, s)", "runs on no input"),
    ],
)
def test_outputs_that_say_nothing_prove_nothing(body, reason, tmp_path):
    report = compare(tmp_path, f"g (float[N] x) => (float[M] y) {{ {body} }}")
    assert report.verdict == "unverified" and reason in report.reason


PICKY = "g (float[N] x) => (float[77] y) <int64[1] s = {77}> { y = Reshape(x, s) }"


def test_the_users_samples_are_used(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(77.0), extra=1)
    (folder := tmp_path / "sets" / "test_data_set_0").mkdir(parents=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(np.arange(77, dtype="f")), folder / "input_0.pb")
    for path in (tmp_path / "a.npz", folder, folder.parent, tmp_path):
        assert compare(tmp_path, PICKY, inputs=[str(path)]).verdict == "verified"


def test_a_sample_can_show_what_generated_inputs_do_not(tmp_path):
    source = "g (float[N] x) => (float[N] y) <float top = {1000}> { y = Min(x, top) }"
    result = "g (float[N] x) => (float[N] y) { y = Identity(x) }"
    np.savez(tmp_path / "a.npz", x=[1, 2000])
    assert compare(tmp_path, source, result, inputs=[str(tmp_path / "a.npz")]).verdict == "failed"


@pytest.mark.parametrize(
    ("arrays", "note"),
    [
        ({"other": 1}, "a.npz has no 'ids'"),
        ({"ids": [1], "mask": [1]}, "wrong shape"),
        ({"ids": [[0.5]], "mask": [[1]]}, "does not fit its type"),
        ({"ids": [[500]], "mask": [[1]]}, "does not run on a.npz"),
    ],
)
def test_a_sample_that_does_not_fit_is_reported(arrays, note, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    report = compare(tmp_path, encoder(), inputs=[str(tmp_path / "a.npz")])
    assert report.verdict == "verified" and note in report.reason


def test_unreadable_samples_and_libraries_are_wrong_calls(tmp_path):
    (tmp_path / "text.npz").write_text("x = 1")
    np.savez(tmp_path / "pickled.npz", x=np.array([{}]))
    for name in ("text.npz", "pickled.npz", "missing.npz"):
        with pytest.raises(ConfigError, match=name):
            compare(tmp_path, PICKY, inputs=[str(tmp_path / name)])
    with pytest.raises(ConfigError, match=r"missing\.so"):
        compare(tmp_path, PICKY, libraries=[str(tmp_path / "missing.so")])


@pytest.mark.slow
def test_custom_operators_are_loaded(tmp_path, operator_library):
    model = """<ir_version: 10, opset_import: ["" : 18, "ai.onnx.contrib" : 1]>
        g (string[N] x) => (string[N] y) { y = ai.onnx.contrib.StringUpper(x) }"""
    libraries = [operator_library]
    assert compare(tmp_path, model).verdict == "unverified"
    assert compare(tmp_path, model, libraries=libraries).coverage == 1
    wrong = model.replace("Upper", "Lower")
    assert compare(tmp_path, model, wrong, libraries=libraries).verdict == "failed"


def test_a_cache_gets_the_head_size_of_its_attention(tmp_path):
    model = build(
        """<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        g (float[batch, seq, 96] qkv, int64[batch, total] mask,
           float[batch, 1, past, kv_cache_dim] keys, float[batch, 1, past, kv_cache_dim] values)
        => (float[batch, seq, 8] y) <int64[1] axis = {1}, int64 one = {1}> {
            count = ReduceSum <keepdims = 0> (mask, axis)
            last = Sub(count, one)
            lengths = Cast <to = 6> (last)
            shape = Shape(mask)
            size = Gather(shape, one)
            longest = Cast <to = 6> (size)
            mixed, new_keys, new_values = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 1> (qkv, , , keys, values, lengths, longest)
            y = MatMul(mixed, w) }""",
        {"w": (48, 8)},
    )
    assert inputs_for(model)["keys"].shape[-1] == 24
    assert compare(tmp_path, model).verdict == "verified"


def test_each_column_gets_the_categories_of_its_encoder(tmp_path):
    source = """<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 3]>
        g (int64[N, 2] x) => (float[N, 1, 5] y) <int64[1] first = {0}, int64[1] second = {1}> {
            year = Gather <axis = 1> (x, first)
            code = ai.onnx.ml.ArrayFeatureExtractor(x, second)
            a = ai.onnx.ml.OneHotEncoder <cats_int64s = [2019, 2020, 2021], zeros = 0> (year)
            b = ai.onnx.ml.OneHotEncoder <cats_int64s = [404, 500], zeros = 0> (code)
            y = Concat <axis = 2> (a, b) }"""
    assert compare(tmp_path, source).verdict == "verified"
    assert compare(tmp_path, source, source.replace("(a, b)", "(b, a)")).verdict == "failed"


def test_each_branch_gets_the_sizes_that_it_needs(tmp_path):
    """Like a voice detector: unnamed dimensions, a state, and one network for each sample rate."""

    def branch(name, length):
        return f"""{name} () => (float[?, 4] {name}_y)
            <int64[2] {name}_s = {{0, {length // 16}}}> {{
            {name}_x = Unsqueeze(sound, one)
            {name}_c = Conv <strides = [16]> ({name}_x, w)
            {name}_f = Reshape({name}_c, {name}_s)
            {name}_m = ReduceMax({name}_f, one)
            {name}_h = Gather(state, zero)
            {name}_y = Add({name}_m, {name}_h) }}"""

    text = f"""g (float[?, ?] sound, float[2, ?, 4] state, int64 rate) => (float[?, 4] y)
        <int64 wide = {{16000}}, int64 zero = {{0}}, int64[1] one = {{1}}> {{
        is_wide = Equal(rate, wide)
        y = If(is_wide) <then_branch = {branch("a", 512)}, else_branch = {branch("b", 256)}> }}"""
    source = build(text, {"w": (1, 1, 16)})
    feeds = inputs_for(source)
    assert (feeds["sound"].shape, feeds["state"].shape) == ((2, 512), (2, 2, 4))
    assert compare(tmp_path, source).coverage == 1
    wrong = build(text.replace("Add(b_m", "Sub(b_m"), {"w": (1, 1, 16)})
    assert compare(tmp_path, source, wrong).verdict == "failed"


@pytest.mark.parametrize(
    ("operator", "beams", "shape"),
    [
        ("GreedySearch", [], "B, L"),
        ("Sampling", [], "B, L"),
        ("BeamSearch", ["beams", "returned", "length_penalty", "repetition_penalty"], "B, R, L"),
    ],
)
def test_text_generation_gets_valid_settings(operator, beams, shape, tmp_path):
    settings = ["max_length", "min_length", *beams]
    declared = [f"{'float' if 'penalty' in name else 'int32'}[1] {name}" for name in settings]
    text = f"""<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        g (int32[B, S] ids, {", ".join(declared)})
        => (int32[{shape}] y) {{
        y = com.microsoft.{operator} <eos_token_id = 0, pad_token_id = 0, model_type = 0,
            decoder = d (int32[b, s] input_ids, int32[b, s] position_ids,
                         int32[b, t] attention_mask, float[2, b, 1, p, 4] past_0)
            => (float[b, s, 20] logits, float[2, b, 1, t, 4] present_0) {{
                scores = Gather(table, input_ids)
                logits = Relu(scores)
                present_0 = Identity(past_0) }}> (ids, {", ".join(settings)}) }}"""

    def model(text):
        table = np.random.default_rng(0).uniform(1, 2, (20, 20)).astype(np.float32)
        table[:, 0] = 0  # onnxruntime leaves the tokens after an early end unwritten
        proto, weight = build(text), [onnx.numpy_helper.from_array(table, "table")]
        proto.graph.node[0].attribute[-1].g.initializer.extend(weight)
        return proto

    report = compare(tmp_path, model(text))
    assert report.verdict == "verified", report.reason
    assert compare(tmp_path, model(text), model(text.replace("Relu", "Sin"))).verdict == "failed"


@pytest.mark.parametrize(
    "body",
    [
        '<int64[4] pads = {0, 96, 0, 96}> { y = Pad <mode = "reflect"> (x, pads) }',
        "<int64[1] k = {1000}> { y, at = TopK(x, k) }",
        "<int64[1] at = {300}> { y = Gather <axis = 1> (x, at) }",
    ],
)
def test_an_axis_grows_until_the_model_accepts_it(tmp_path, body):
    report = compare(tmp_path, f"g (float[B, T] x) => (float[B, ?] y) {body}")
    assert (report.verdict, report.reason) == ("verified", None)


def test_only_the_first_generated_input_can_show_a_lack_of_memory(tmp_path, monkeypatch):
    text = "g (float[B, T] x) => (float[B, T] y) { y = Relu(x) }"
    run_session, most = program.run_session, 1000

    def run(session, feeds, *rest):
        if not 3 < feeds["x"].size <= most:
            raise MemoryError("std::bad_alloc")
        return run_session(session, feeds, *rest)

    monkeypatch.setattr(program, "run_session", run)
    assert compare(tmp_path, text).verdict == "verified"
    most = 0
    with pytest.raises(MemoryError):
        compare(tmp_path, text)
