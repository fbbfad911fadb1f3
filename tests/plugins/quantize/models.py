"""Small models with random weights, and samples for them."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine import Settings, Target, Verification, hookimpl, load_plugins, real_samples
from graphmill.engine.build import optimize_file
from graphmill.engine.testing import parse_model, scripted_target
from graphmill.plugins.quantize.workbench import Workbench


def model(text, opset=18, dtype=np.float32, **weights):
    """`weights` are arrays, or the shapes of random ones."""
    proto, rng = parse_model(text, opset=opset), np.random.default_rng(0)
    for node in proto.graph.node:
        node.name = node.output[-1]
    for name, given in weights.items():
        if isinstance(given, tuple):
            given = (rng.standard_normal(given) / np.sqrt(np.prod(given) / given[0])).astype(dtype)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(given, name))
    return proto


def mlp(width=64, opset=18):
    text = f"""g (float[N, S, {width}] x) => (float[N, S, {width}] embedding) {{
        a = MatMul(x, up)  b = Add(a, bias)  c = MatMul(x, gate)
        d = Tanh(b)  e = Add(d, c)  embedding = MatMul(e, down) }}"""
    wide = (width, 2 * width)
    return model(text, opset, up=wide, gate=wide, down=wide[::-1], bias=np.ones(wide[1], "f"))


def residual_block(opset=18):
    text = """g (float[N, 3, 12, 12] x) => (float[N, 8, H, W] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, stem, stem_bias)  b = Relu(a)
        c = Conv<pads = [2, 2, 2, 2], dilations = [2, 2], group = 4>(b, grouped)  d = Relu(c)
        e = Conv(d, point)  f = Add(e, b)  h = Relu(f)
        i = Conv(h, again)  j = Add(i, h)  k = Relu(j)
        l = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(k, last)  y = Clip(l, zero, six) }"""
    uneven = np.random.default_rng(1).normal(size=(16, 3, 3, 3)).astype("f") / 5
    uneven[0] *= 10
    return model(
        text,
        opset,
        stem=uneven,
        stem_bias=np.linspace(-1, 1, 16, dtype="f"),
        grouped=(16, 4, 3, 3),
        point=(16, 16, 1, 1),
        again=(16, 16, 1, 1),
        last=(8, 16, 3, 3),
        zero=np.array(0, "f"),
        six=np.array(6, "f"),
    )


def merged_decoder():
    """Both branches use one table and one layer, and the head is tied to the table."""
    branch = """{0} () => (float[N, S, 64] out) {{
        e = Gather(table, ids)  h = MatMul(e, w)  out = {1}(h) }}"""
    text = f"""g (int64[N, S] ids, float[N, P, 64] past, bool[1] use_cache_branch)
        => (float[N, S, 96] logits, float[N, T, 64] present) {{
        t = If<then_branch = {branch.format("a", "Tanh")},
            else_branch = {branch.format("b", "Softsign")}>(use_cache_branch)
        present = Concat<axis = 1>(past, t)  head = Transpose(table)  logits = MatMul(t, head) }}"""
    table = np.random.default_rng(1).normal(size=(96, 64)).astype("f") / 2
    return model(text, table=table, w=(64, 64))


def prompt(rng):
    past = np.zeros((1, 0, 64), "f")
    return {
        "ids": rng.integers(96, size=(1, 8)),
        "past": past,
        "use_cache_branch": np.array([False]),
    }


def normal(*shape, dtype=np.float32):
    return lambda rng: {"x": rng.standard_normal(shape).astype(dtype)}


def save_samples(folder, make, count=32):
    folder.mkdir(exist_ok=True)
    for seed in range(count):
        np.savez(folder / f"{seed}.npz", **make(np.random.default_rng(seed)))
    return Verification(inputs=(str(folder),))


def workbench(proto, folder, make, target="onnxruntime"):
    loaded = ir.from_proto(proto)
    dataset = real_samples(loaded, Settings(verify=save_samples(folder, make)))
    return Workbench(loaded, Target(target), dataset, {})


def with_forms(proto, bench, forms):
    loaded = ir.from_proto(proto)
    bench.apply(loaded, forms)
    onnx.checker.check_model(result := ir.to_proto(loaded), full_check=True)
    return result


def run(proto, feeds):
    return Target().open(proto.SerializeToString(), "optimized").run(None, feeds)[0]


def relative_error(actual, expected):
    return np.linalg.norm(np.float32(actual) - expected) / np.linalg.norm(np.float32(expected))


def clock(**seconds):
    """A scripted clock, by which each operator takes these seconds, or a function of the rows."""
    seconds = {
        "MatMul": 1.0,
        "Gemm": 1.0,
        "Conv": 1.0,
        "MatMulIntegerToFloat": 0.4,
        "MatMulNBits": 0.6,
    } | seconds

    def run_s(proto, feeds):
        rows = max(value.size // value.shape[-1] for value in feeds.values() if value.ndim)
        costs = (seconds.get(node.op_type, 0.001) for node in proto.graph.node)
        return sum(cost(rows) if callable(cost) else cost * rows for cost in costs)

    return run_s


def build(folder, source, make, name="out", register=None, seconds=None, **settings):
    """Optimize `source`, by default for a target with a scripted clock, and without `lower`."""
    onnx.save(source, folder / "in.onnx")
    verify = save_samples(folder / "samples", make)
    defaults = {"verify": verify, "strict": True, "target": "scripted", "skip": ("lower",)}
    settings = Settings(**defaults | settings)
    plugins = {"clock": scripted_target(seconds or clock())}
    if register:
        plugins["trial"] = SimpleNamespace(register_passes=hookimpl(register))
    output = folder / f"{name}.onnx"
    result = optimize_file(folder / "in.onnx", output, settings, load_plugins(plugins))
    assert result.status == "done", result.error
    return result, onnx.load(output)


def operators(proto):
    return [node.op_type for node in proto.graph.node]
