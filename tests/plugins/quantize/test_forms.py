"""Every form computes its layer, on any CPU and in any batch."""

import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import Settings, Target, machine, real_samples, walk
from graphmill.plugins.quantize import rounding
from graphmill.plugins.quantize.find import find_layers
from graphmill.plugins.quantize.layers import (
    FLOAT,
    SHARED,
    STATIC,
    STORED,
    STORED_16,
    Allowed,
    Form,
)
from graphmill.plugins.quantize.workbench import Workbench
from tests.downstream.old_runtimes import run_in_oldest, run_in_web
from tests.plugins.quantize import models
from tests.plugins.quantize.models import normal, relative_error, run, with_forms, workbench

INTEGER_WEIGHTS = {"MatMulInteger": 1, "MatMulIntegerToFloat": 1, "QLinearConv": 3}
ROTATED = Form("rows", smoothing="spread", is_centred=True, is_rotated=True)


def every_form(folder, target, opset):
    source = models.mlp(80, opset)  # no block divides this width
    bench = workbench(source, folder, normal(1, 8, 80), target)
    forms = bench.layers[0].forms(Allowed(opset, target == "onnxruntime", True, True))
    return source, {form: with_forms(source, bench, [form, form]) for form in forms}


@pytest.fixture(scope="module", params=[("onnxruntime", 11), ("standard", 18)], ids=str)
def quantized(request, tmp_path_factory):
    return request.param[0], *every_form(tmp_path_factory.mktemp("forms"), *request.param)


def test_every_form_is_close_and_keeps_the_interface(quantized):
    target, source, results = quantized
    feeds = normal(2, 5, 80)(np.random.default_rng(99))
    for form, result in results.items():
        error = relative_error(run(result, feeds), run(source, feeds))
        assert 0 < error < {4: 0.2, 8: 0.04, 16: 1e-4}[form.bits], form
        assert (result.graph.input, result.graph.output) == (
            source.graph.input,
            source.graph.output,
        )
        assert result.ByteSize() < (0.55 if form.bits == 16 else 0.45) * source.ByteSize()
        assert target == "onnxruntime" or not any(node.domain for node in result.graph.node)


def test_no_answer_depends_on_the_rest_of_the_batch(quantized):
    x = normal(1, 5, 80)(np.random.default_rng(99))["x"]
    for form, result in quantized[2].items():
        quiet, loud = (run(result, {"x": np.concatenate([x, x * k])})[0] for k in (1, 1000))
        assert np.array_equal(quiet, loud), form


def test_a_scale_for_the_batch_is_offered_only_on_request(tmp_path):
    source, x = models.mlp(), normal(1, 5, 64)(np.random.default_rng(99))["x"]
    bench = workbench(source, tmp_path, normal(1, 8, 64))
    assert Form("batch") not in bench.layers[0].forms(Allowed(18, True, False, True))
    assert Form("batch") in bench.layers[0].forms(Allowed(18, True, False, False))
    result = with_forms(source, bench, [Form("batch")] * 2)
    quiet, loud = (run(result, {"x": np.concatenate([x, x * k])})[0] for k in (1, 1000))
    assert relative_error(quiet, run(source, {"x": x})[0]) < 0.04 < relative_error(loud, quiet)


def largest_sum_of_two_products(proto, largest_input=255):
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in proto.graph.initializer}
    nodes = [node for node in proto.graph.node if node.op_type in INTEGER_WEIGHTS]
    used = [weights[node.input[INTEGER_WEIGHTS[node.op_type]]] for node in nodes]
    signed = [array for array in used if array.dtype == np.int8]  # other kernels add in 32 bits
    return 2 * largest_input * max((np.abs(array.astype(int)).max() for array in signed), default=0)


def test_no_sum_can_saturate_without_vnni(quantized, tmp_path):
    source = models.residual_block()
    convs = with_forms(source, workbench(source, tmp_path, normal(1, 3, 12, 12)), [STATIC] * 5)
    sums = [largest_sum_of_two_products(convs)] + [
        largest_sum_of_two_products(result, 127 if form.kernel == "split" else 255)
        for form, result in quantized[2].items()
    ]
    assert 30_000 < sums[0] <= max(sums) <= np.iinfo(np.int16).max


EMULATED = """
import sys, numpy as np, onnxruntime as ort
for path in sys.argv[1:]:
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    np.save(path + ".npy", session.run(None, {"x": np.load(path + ".x.npy")})[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_a_cpu_without_vnni_gives_the_same_answers(tmp_path, monkeypatch):
    def convs(folder):
        source = models.residual_block()
        return with_forms(source, workbench(source, folder, normal(1, 3, 12, 12)), [STATIC] * 5)

    _, forms = every_form(tmp_path / "dense", "onnxruntime", 18)
    cases = {str(form): (m, (1, 9, 80)) for form, m in forms.items() if form == form.bare}
    cases["convs"] = convs(tmp_path / "convs"), (1, 3, 12, 12)
    monkeypatch.setattr("graphmill.plugins.quantize.dense.SAFE_LIMIT", 127)
    cases["unsafe"] = every_form(tmp_path / "dense", "onnxruntime", 18)[1][STATIC], (1, 9, 80)
    here = {}
    for name, (proto, shape) in cases.items():
        onnx.save(proto, path := tmp_path / f"{name}.onnx")
        np.save(f"{path}.x.npy", x := 2 * normal(*shape)(np.random.default_rng(99))["x"])
        here[path] = run(proto, {"x": x})
    emulator = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", EMULATED]
    subprocess.run([*emulator, *here], check=True, capture_output=True, timeout=600)
    errors = {path.stem: relative_error(np.load(f"{path}.npy"), y) for path, y in here.items()}
    assert errors.pop("unsafe") > 0.01 or "vnni" not in machine()["cpu"]
    assert max(errors.values()) < 2e-3, errors


@pytest.mark.slow
@pytest.mark.parametrize("run_elsewhere", [run_in_oldest, run_in_web])
def test_every_form_of_the_default_version_agrees_in_older_runtimes(tmp_path, run_elsewhere):
    source, x = models.mlp(256), normal(2, 5, 256)(np.random.default_rng(99))["x"]
    bench, together = workbench(source, tmp_path, normal(1, 8, 256)), onnx.GraphProto(name="all")
    for number, form in enumerate(bench.layers[0].forms(Allowed(18, True, True, False))):
        if Target().allows(since=form.since) and not form.smoothing and not form.is_centred:
            result = onnx.compose.add_prefix(with_forms(source, bench, [form] * 2), f"f{number}_")
            together.MergeFrom(result.graph)
    opsets = [*source.opset_import, onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(together, opset_imports=opsets, ir_version=source.ir_version)
    onnx.save(model, path := tmp_path / "all.onnx")
    feeds = {value.name: x for value in together.input}
    here, there = Target().load(path)(feeds), run_elsewhere(path, feeds)
    assert len(here) == 20 and all(relative_error(there[n], y) < 0.02 for n, y in here.items())


@pytest.mark.parametrize(
    "forms",
    [[STATIC] * 5, [STORED] * 5, [STATIC, FLOAT, STATIC, STORED, STATIC], [FLOAT, *[STATIC] * 4]],
)
def test_convolutions_are_close_in_any_mix(tmp_path, forms):
    source, feeds = models.residual_block(), normal(2, 3, 12, 12)(np.random.default_rng(99))
    result = with_forms(source, workbench(source, tmp_path, normal(1, 3, 12, 12)), forms)
    assert 0 < relative_error(run(result, feeds), run(source, feeds)) < 0.05
    if set(forms) == {STATIC}:  # the input, and the result of each Add
        assert Counter(node.op_type for node in result.graph.node)["QuantizeLinear"] == 3


@pytest.mark.parametrize(
    ("body", "is_clipped"),
    [
        ("s = Add(c, x)  y = Relu(s)", True),
        ("s = Add(x, c)  y = Relu(s)", True),
        ("s = Add(c, x)  y = Abs(s)", False),
        ("s = Add(c, x)  r = Relu(s)  y = Sub(r, s)", False),
        ("s = Add(c, x)  r = Relu(s)  y = Sub(r, c)", False),
    ],
)
def test_no_range_is_spent_on_what_a_residual_relu_turns_into_zero(tmp_path, body, is_clipped):
    text = f"g (float[N, 8, 6, 6] x) => (float[N, 8, 6, 6] y) {{ c = Conv(x, w, b)  {body} }}"
    bias = np.float32([-200] + [0] * 7)  # one channel lies far below zero
    source = models.model(text, w=(8, 8, 1, 1), b=bias)
    result = with_forms(source, workbench(source, tmp_path, normal(1, 8, 6, 6)), [STATIC])
    feeds = normal(2, 8, 6, 6)(np.random.default_rng(99))
    found, expected = run(result, feeds), run(source, feeds)
    assert relative_error(found, expected) < 0.03
    assert (relative_error(found[:, 1:], expected[:, 1:]) < 0.03) == is_clipped


def test_a_residual_may_peak_in_a_channel_that_was_quiet_in_the_samples(tmp_path):
    def make(rng, loud=0):
        x = np.abs(rng.standard_normal((1, 16, 2, 2), "f"))
        x[:, loud] = 30
        return {"x": x}

    text = """g (float[N, 16, 2, 2] x) => (float[N, 16, 2, 2] y) {
        c = Conv(x, w, b)  s = Add(c, x)  y = Relu(s) }"""
    weights = np.eye(16, dtype="f")[..., None, None].repeat(3, 2).repeat(3, 3) / 1000
    text = text.replace("Conv", "Conv<pads = [1, 1, 1, 1]>")
    source = models.model(text, w=weights, b=np.float32([0] * 15 + [-40]))
    result = with_forms(source, workbench(source, tmp_path, make), [STATIC])
    feeds = make(np.random.default_rng(99), loud=15)
    np.testing.assert_allclose(run(result, feeds), run(source, feeds), atol=0.3)


def test_evening_out_channels_changes_weights_but_not_answers(tmp_path):
    source, feeds = models.residual_block(), normal(2, 3, 12, 12)(np.random.default_rng(99))
    result = with_forms(source, workbench(source, tmp_path, normal(1, 3, 12, 12)), [FLOAT] * 5)
    assert result.graph.initializer[0].raw_data != source.graph.initializer[0].raw_data
    assert relative_error(run(result, feeds), run(source, feeds)) < 1e-5


def selective(steady, *shape):
    """Every channel is faint, except the few that answer to this input, as to its class.

    The first `steady` channels are always loud.
    """

    def make(rng):
        x = np.abs(rng.standard_normal(shape, "f"))
        x[:, rng.choice(shape[1], 3)] *= 30
        x[:, :steady] = 30 + rng.standard_normal(x[:, :steady].shape)
        return {"x": x}

    return make


@pytest.mark.parametrize(
    "forms",
    [
        [Form("static", smoothing="peak")],
        [Form("static", smoothing="peak", is_centred=True)],
        [Form("static", smoothing="peak", outliers=16)],
        [Form("static", outliers=16)],
        [FLOAT, STATIC],
    ],
    ids=lambda forms: str(forms[-1]),
)
@pytest.mark.parametrize("steady", [0, 16])
def test_later_requests_lose_no_more_than_the_samples_show(tmp_path, forms, steady):
    if len(forms) == 1:
        text = "g (float[N, 256] x) => (float[N, 64] y) { y = MatMul(x, w) }"
        source, make = models.model(text, w=(256, 64)), selective(steady, 1, 256)
    else:
        text = """g (float[N, 256, 1, 1] x) => (float[N, 64, 1, 1] y) {
            a = Conv(x, same)  h = Relu(a)  y = Conv(h, w) }"""
        same = np.eye(256, dtype="f")[..., None, None]
        source, make = (
            models.model(text, same=same, w=(64, 256, 1, 1)),
            selective(steady, 1, 256, 1, 1),
        )
    result = with_forms(source, workbench(source, tmp_path, make), forms)
    errors = []
    for seeds in (range(32), range(100, 300)):  # the samples, and later requests
        feeds = {"x": np.concatenate([make(np.random.default_rng(s))["x"] for s in seeds])}
        errors.append(relative_error(run(result, feeds), run(source, feeds)))
    assert errors[1] < 1.5 * errors[0], errors


def test_smoothing_and_centring_tame_outlier_channels(tmp_path):
    def make(rng):
        x = rng.standard_normal((1, 8, 64), "f")
        x[..., 0], x[..., 1] = 30 * x[..., 0], 300 + x[..., 1]
        return {"x": x}

    bench = workbench(models.mlp(), tmp_path, make)
    tamed = Form("static", smoothing="peak", is_centred=True)
    errors = bench.layers[0].local_errors([STATIC, tamed], bench.seen[0])
    assert errors[tamed] < errors[STATIC] / 10


def test_outlier_channels_can_be_multiplied_in_float(tmp_path):
    def make(rng):
        return {"x": rng.standard_normal((1, 8, 256), "f") * np.where(np.arange(256) % 50, 1, 200)}

    text = "g (float[N, S, 256] x) => (float[N, S, 32] y) { y = MatMul(x, w) }"
    source, feeds = models.model(text, w=(256, 32)), make(np.random.default_rng(99))
    bench, feeds["x"] = workbench(source, tmp_path, make), feeds["x"].astype("f")
    forms = [STATIC, Form("static", outliers=16), Form("static", 8, 0, "peak", True, 16)]
    results = (run(with_forms(source, bench, [form]), feeds) for form in forms)
    plain, *split = (relative_error(y, run(source, feeds)) for y in results)
    assert max(split) < plain / 5
    predicted = bench.layers[0].local_errors(forms, bench.seen[0])
    assert 0.5 < predicted[forms[1]] ** 0.5 / split[0] < 2


def test_what_calibration_keeps_does_not_grow_with_the_samples(tmp_path):
    loaded = ir.from_proto(models.mlp())

    def rows_kept(count):
        verify = models.save_samples(tmp_path / str(count), normal(1, 200, 64), count)
        bench = Workbench(loaded, Target(), real_samples(loaded, Settings(verify=verify)), {})
        return len(bench.seen[0].typical_rows())

    assert rows_kept(32) == pytest.approx(rows_kept(128), rel=0.05)


def test_error_feedback_beats_plain_rounding_on_correlated_inputs():
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(2000, 12)) @ rng.normal(size=(12, 150))).astype("f")
    matrix = rng.normal(size=(150, 20)).astype("f")
    steps = rounding.block_steps(matrix, 32, 7)

    def error(feedback):
        integers = rounding.round_weights(matrix, steps, 32, 7, feedback)
        return relative_error(
            rows[1000:] @ rounding.expand(integers, steps, 32), rows[1000:] @ matrix
        )

    assert error(rounding.error_feedback(rows[:1000])) < 0.6 * error([])


def test_gemm_with_its_attributes_in_half_precision(tmp_path):
    text = """g (float16[N, 64] x) => (float16[N, 48] y) {
        y = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(x, w, c) }"""
    source = models.model(text, dtype=np.float16, w=(48, 64), c=np.full((1, 48), 0.1, "f2"))
    make = normal(1, 64, dtype=np.float16)
    result = with_forms(source, workbench(source, tmp_path, make), [Form("rows")])
    feeds = make(np.random.default_rng(99))
    assert relative_error(run(result, feeds), run(source, feeds)) < 0.03


@pytest.mark.parametrize(("shape", "absorbed"), [((1, 64), True), ((64,), False)])
def test_a_bias_is_absorbed_unless_it_adds_an_axis(shape, absorbed):
    text = f"""g (float{list(shape)} x) => (float[1, 48] y) {{
        a = Relu(x)  b = MatMul(a, w)  y = Add(b, c) }}"""
    (layer,) = find_layers(ir.from_proto(models.model(text, w=(64, 48), c=(1, 48)))).layers
    assert (layer.products[0].bias is not None) == absorbed


def test_the_branches_of_a_merged_decoder_share_their_weights(tmp_path):
    source = models.merged_decoder()
    bench = workbench(source, tmp_path, models.prompt)
    assert [len(layer.sites) for layer in bench.layers] == [1, 2, 2]
    assert [bench.shapes[2][name] for name in ("prompt", "token")] == [[(1, 8, 64)], [(1, 1, 64)]]
    result = with_forms(source, bench, [STATIC, STORED, STATIC])
    large = [t.data_type for t in result.graph.initializer if np.prod(t.dims) > 2000]
    assert large == [onnx.TensorProto.INT8] * 3
    assert "Transpose" not in [node.op_type for node in walk(ir.from_proto(result).graph)]
    for branch in (False, True):
        feeds = models.prompt(np.random.default_rng(99)) | {"use_cache_branch": np.array([branch])}
        assert relative_error(run(result, feeds), run(source, feeds)) < 0.04


@pytest.mark.parametrize(
    "head",
    [
        STORED,
        Form("rows", smoothing="spread"),
        Form("blocks", 8, 32),
        Form("blocks", 8, 128),
        ROTATED,
    ],
)
def test_a_tied_table_reads_the_heads_weights(tmp_path, head):
    source, feeds = models.merged_decoder(), models.prompt(np.random.default_rng(99))
    result = with_forms(source, workbench(source, tmp_path, models.prompt), [head, SHARED, STORED])
    assert sum(np.prod(tensor.dims) > 2000 for tensor in result.graph.initializer) == 2
    assert relative_error(run(result, feeds), run(source, feeds)) < 0.04


def test_layers_that_must_stay_say_why():
    text = """g (float[N, 64] x, float[64, 64] given) => (float[N, 64] y) {
        w = DequantizeLinear(integers, step)  a = MatMul(x, w)  b = MatMul(a, given)
        kept = MatMul(b, own)  c = MatMul(kept, own)
        y = Loop<body = body (int64 i, bool go, float[N, 64] v) => (bool on, float[N, 64] u) {
            on = Identity(go)  u = MatMul(v, own) }>(count, , c) }"""
    weights = {"integers": np.ones((64, 64), np.int8), "step": np.array(1, "f")}
    source = models.model(text, given=(64, 64), own=(64, 64), count=np.array(2), **weights)
    for node in (*source.graph.node, *source.graph.node[-1].attribute[0].g.node):
        node.name = node.output[0]
    found = find_layers(ir.from_proto(source), {3: "it is kept"})
    assert [type(layer).__name__ for layer in found.layers] == ["Dense", "StoredWeights"]
    assert {name: why.split()[2] for name, why in found.passed_over.items()} == {
        "a": "quantized",
        "b": "override",
        "kept": "kept",
    }


RECURRENT = """g (float[T, 1, 64] x) => (float[1, 1, 32] y) {{
    "", y = {}<hidden_size = 32>(x, w, r) }}"""
WITHOUT_A_KERNEL = {
    "LSTM": (RECURRENT.format("LSTM"), (5, 1, 64), {"w": (1, 128, 64), "r": (1, 128, 32)}),
    "GRU": (RECURRENT.format("GRU"), (5, 1, 64), {"w": (1, 96, 64), "r": (1, 96, 32)}),
    "ConvTranspose": (
        "g (float[N, 32, 4] x) => (float[N, 32, 10] y) { y = ConvTranspose<strides = [2]>(x, w) }",
        (1, 32, 4),
        {"w": (32, 32, 4)},
    ),
    "three axes": (
        "g (float[2, N, 64] x) => (float[2, N, 64] y) { y = MatMul(x, w) }",
        (2, 3, 64),
        {"w": (2, 64, 64)},
    ),
    "weights first": (
        "g (float[64, N] x) => (float[96, N] y) { y = MatMul(w, x) }",
        (64, 3),
        {"w": (96, 64)},
    ),
    "in a loop": (
        """g (float[N, 64] x) => (float[N, 64] y) <int64 count = {2}> {
        y = Loop<body = body (int64 i, bool go, float[N, 64] v) => (bool on, float[N, 64] u) {
            on = Identity(go)  u = MatMul(v, w) }>(count, , x) }""",
        (3, 64),
        {"w": (64, 64)},
    ),
}


@pytest.mark.parametrize(
    ("text", "shape", "weights"), WITHOUT_A_KERNEL.values(), ids=WITHOUT_A_KERNEL
)
def test_other_weights_are_stored_as_integers(tmp_path, text, shape, weights):
    source, feeds = models.model(text, **weights), normal(*shape)(np.random.default_rng(99))
    bench = workbench(source, tmp_path, normal(*shape))
    for form, share, error in ((STORED, 0.36, 0.02), (STORED_16, 0.61, 1e-4)):
        result = with_forms(source, bench, [form])
        assert result.ByteSize() < share * source.ByteSize()
        assert 0 < relative_error(run(result, feeds), run(source, feeds)) < error
    switched, [switch] = bench.open_switched([(0, STORED_16)])
    assert np.allclose(
        switched(feeds | {switch: np.array(True)})["y"], run(result, feeds), atol=1e-6
    )


@pytest.mark.parametrize("rare", range(0, 32, 4))
def test_a_range_covers_one_rare_sample_and_a_later_one_twice_as_large(tmp_path, rare):
    text = "g (float[N, 8, 6, 6] x) => (float[N, 8, 4, 4] y) { y = Conv(x, w) }"
    source, sizes = models.model(text, w=(8, 8, 3, 3)), iter(np.where(np.arange(32) == rare, 5, 1))
    bench = workbench(
        source, tmp_path, lambda rng: {"x": normal(1, 8, 6, 6)(rng)["x"] * int(next(sizes))}
    )
    result = with_forms(source, bench, [STATIC])
    feeds = {"x": 10 * normal(1, 8, 6, 6)(np.random.default_rng(99))["x"]}
    assert relative_error(run(result, feeds), run(source, feeds)) < 0.05


def test_the_accurate_forms_of_older_runtimes_are_more_accurate(tmp_path):
    def make(rng):
        return {"x": rng.standard_t(4, (1, 8, 256)).astype("f")}

    text = "g (float[N, S, 256] x) => (float[N, S, 64] y) { y = MatMul(x, w) }"
    source, feeds = models.model(text, w=(256, 64)), make(np.random.default_rng(99))
    bench, unsigned = workbench(source, tmp_path, make), Form("rows", is_unsigned=True)
    forms = [Form("rows"), unsigned, Form("split"), STORED, Form("stored", block=32)]
    errors = [
        relative_error(run(with_forms(source, bench, [f]), feeds), run(source, feeds))
        for f in forms
    ]
    assert errors[0] > 1.2 * errors[1] and errors[1] > 1.3 * errors[2] > 1.4 * errors[4]
    assert errors[2] == pytest.approx(errors[3], rel=0.05)
    predicted = bench.layers[0].local_errors(forms, bench.seen[0])
    assert [predicted[form] ** 0.5 for form in forms] == pytest.approx(errors, rel=0.25)


def test_a_tied_table_reads_channels_that_the_head_keeps_in_float(tmp_path):
    text = """g (int64[N, S] ids) => (float[N, S, 256] e, float[N, S, 96] logits) {
        e = Gather(table, ids)  head = Transpose(table)  logits = MatMul(e, head) }"""
    source = models.model(text, table=(96, 256))

    def make(rng):
        return {"ids": rng.integers(96, size=(1, 8))}

    head = Form("rows", smoothing="peak", outliers=16, is_unsigned=True)
    result = with_forms(source, workbench(source, tmp_path, make), [SHARED, head])
    assert result.ByteSize() < 0.42 * source.ByteSize()
    feeds = make(np.random.default_rng(99))
    assert relative_error(run(result, feeds), run(source, feeds)) < 0.02


def test_a_heavy_tailed_input_gets_no_fixed_range(tmp_path):
    def make(rng):
        return {"x": normal(1, 1, 64)(rng)["x"] * float(rng.lognormal())}

    bench = workbench(models.mlp(), tmp_path, make)
    errors = bench.layers[0].local_errors([STATIC, Form("rows")], bench.seen[0])
    assert errors[Form("rows")] < 1e-3 and errors[STATIC] == np.inf


def test_a_large_diagonal_is_kept_apart_so_that_it_sets_no_step(tmp_path):
    text = "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"
    added = np.random.default_rng(0).normal(0, 0.01, (64, 64))
    source = models.model(text, w=(2 * np.eye(64) + added).astype("f"))
    bench, x = workbench(source, tmp_path, normal(8, 64)), normal(8, 64)(np.random.default_rng(99))
    forms = [Form("stored", block=32), Form("stored", block=32, keeps_peaks=True)]
    results = (run(with_forms(source, bench, [form]), x) - 2 * x["x"] for form in forms)
    plain, apart = (relative_error(y, x["x"] @ added) for y in results)
    assert apart < 0.007 < plain / 10


def test_a_rotation_tames_peaks_that_move_from_channel_to_channel(tmp_path):
    def make(rng, batch=2):
        return {"x": normal(batch, 8, 256)(rng)["x"] ** 3}

    source = models.model(
        "g (float[N, S, 256] x) => (float[N, S, 64] y) { y = MatMul(x, w) }", w=(256, 64)
    )
    bench, feeds = workbench(source, tmp_path, make), make(np.random.default_rng(99), batch=64)
    # Unsigned weights use all eight bits, so that the input's rounding shows.
    forms = [Form("rows", is_unsigned=True, is_rotated=is_rotated) for is_rotated in (False, True)]
    plain, rotated = (with_forms(source, bench, [form]) for form in forms)
    errors = [relative_error(run(m, feeds), run(source, feeds)) for m in (plain, rotated)]
    assert errors[1] < 0.75 * errors[0]
    estimated = bench.layers[0].local_errors(forms, bench.seen[0])[forms[1]]
    assert errors[1] ** 2 == pytest.approx(estimated, rel=0.4)
    loud = run(rotated, {"x": feeds["x"] * np.float32([1, 1000] * 32).reshape(64, 1, 1)})
    assert np.array_equal(loud[0], run(rotated, feeds)[0])
    for shape in [(0, 3), (3, 0), (0, 0)]:
        assert run(rotated, {"x": np.zeros((*shape, 256), "f")}).shape == (*shape, 64)


NORMS = {
    "n = LayerNormalization(x, gain, offset)": 0,
    "n = LayerNormalization<epsilon=0.5>(x, gain)": 0,
    "n = RMSNormalization(x, gain)": 1,
    "t = Tanh(x) g = Mul(gain, t) n = Add(g, offset)": 0,
    "t = Tanh(x) n = Mul(t, gain)": 1,
    "t = Tanh(x) n = Add(t, offset)": 2,
    "n = LayerNormalization(x, gain, x)": 2,
    "t = Tanh(x) g = Mul(t, gain) n = Add(g, offset) other = Neg(g)": 2,
    "n = LayerNormalization(x, gain, offset) other = Neg(n)": 2,
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_normalization_that_only_the_layer_reads_smooths_and_centres_its_input(tmp_path, norm):
    text = f"""g (float[N, S, 64] x) => (float[N, S, 64] y) {{ {norm}
        a = MatMul(n, u)  b = MatMul(n, v)  y = Sum(a, b{", other" * ("other" in norm)}) }}"""
    vectors = {
        "gain": np.geomspace(0.1, 9, 64, dtype="f"),
        "offset": np.linspace(-9, 9, 64, dtype="f"),
    }
    vectors = {name: vector for name, vector in vectors.items() if name in norm}
    source = models.model(text, 23, u=(64, 64), v=(64, 64), **vectors)
    bench, evened = workbench(source, tmp_path, normal(1, 8, 64)), Form("split", 8, 0, "peak", True)
    plain, result = (with_forms(source, bench, [form]) for form in (evened.bare, evened))
    added = len(result.graph.node) - len(plain.graph.node)
    biases = 2  # centring gives each product one
    assert added - biases == bench.layers[0].overhead_steps(evened) == NORMS[norm]
    assert "Normalization" not in norm or "n" in {node.name for node in result.graph.node}
    feeds = normal(2, 5, 64)(np.random.default_rng(99))
    assert relative_error(run(result, feeds), run(source, feeds)) < 0.01
    switched, [switch] = bench.open_switched([(0, evened)])
    probed = switched({**feeds, switch: np.array(True)})["y"]
    assert relative_error(probed, run(result, feeds)) < 1e-4
