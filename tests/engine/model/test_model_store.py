"""Whatever a model store holds gives a right result or a cause in one line."""

import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest

from graphmill.engine import ConfigError, Settings, load_plugins, open_session
from graphmill.engine.build import optimize_file
from graphmill.engine.model import load
from graphmill.engine.testing import parse_model
from tests.benchmarks.graph_width import doubling
from tests.engine.model.test_round_trip import WEIGHT, nested, sparse, weighted, zip_map

REGISTRY = load_plugins()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
GOOD = weighted().SerializeToString()


def optimize(source, folder):
    return optimize_file(source, folder / "out" / source.name, Settings(strict=True), REGISTRY)


def assert_refused(source, folder, cause):
    result = optimize(source, folder)
    assert (result.status, result.cause) == ("failed", "bad_model"), result.error
    assert cause in result.error and "\n" not in result.error
    assert not list(folder.glob("out/*"))


def assert_verified(source, folder):
    result = optimize(source, folder)
    assert (result.status, result.verification) == ("done", "verified"), result.error or result
    return result


def archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        zipped.writestr("archive/data.pkl", "")
    return file.getvalue()


def text_model(body, opset=18):
    return parse_model(f"g (float[N] x) => (float[N] y) {{ {body} }}", opset)


def edited(edit):
    edit(model := weighted())
    return model.SerializeToString()


def external(folder, location="w.bin", name="m.onnx"):
    model = weighted()
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


NOT_MODELS = {
    "the file is empty": b"",
    "truncated": GOOD[:5000],
    "names no opset": GOOD[:-6],
    "Git LFS pointer": LFS_POINTER,
    "HTML": b"\n<!DOCTYPE html><html>Not found</html>",
    "JSON": b'{"error": "denied"}',
    ".ort format": b"\x14\0\0\0ORTM" + bytes(64),
    "zip archive": archive(),
    "pickle": pickle.dumps({"weights": 1}, 2),
    "safetensors": b'\x10\0\0\0\0\0\0\0{"w":{}}',
    "macOS": b"\0\x05\x16\x07\0\x02\0\0Mac OS X",
    "cannot be parsed": b"Entry not found",
    "has a cycle": text_model("a = Add(x, y)  y = Neg(a)").SerializeToString(),
    "'a' is used but never defined": text_model("y = Add(x, a)").SerializeToString(),
    "'y' is defined twice": text_model("y = Neg(x)  y = Abs(x)").SerializeToString(),
    "does not fit its shape": edited(lambda model: model.graph.initializer[0].dims.append(2)),
    "not UTF-8": GOOD.replace(b"MatMul", b"M\xe4tMul"),
    "training_info": edited(lambda model: model.training_info.add()),
    "upgrade onnx": GOOD + b"\xf8\x07\x01",
}


@pytest.mark.parametrize("cause", NOT_MODELS)
def test_a_file_that_is_no_model_says_what_it_is(cause, tmp_path):
    (tmp_path / "m.onnx").write_bytes(NOT_MODELS[cause])
    assert_refused(tmp_path / "m.onnx", tmp_path, cause)


def test_links_and_special_files(tmp_path):
    (tmp_path / "loop.onnx").symlink_to("loop.onnx")
    (tmp_path / "broken.onnx").symlink_to("gone")
    os.mkfifo(tmp_path / "pipe.onnx")
    assert_refused(tmp_path / "loop.onnx", tmp_path, "symbolic links")
    assert_refused(tmp_path / "broken.onnx", tmp_path, "leads nowhere")
    assert_refused(tmp_path / "pipe.onnx", tmp_path, "not a regular file")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "is missing"), (bytes(100), "16,284 bytes short"), (LFS_POINTER, "Git LFS pointer")],
    ids=["missing", "short", "pointer"],
)
def test_bad_external_data(content, cause, tmp_path):
    if content:
        (tmp_path / "w.bin").write_bytes(content)
    assert_refused(external(tmp_path), tmp_path, cause)


def test_external_data_may_not_leave_the_folder(tmp_path):
    WEIGHT.tofile(secret := tmp_path / "secret")
    for location in ("../secret", str(secret), "a/../../secret", "..\\secret"):
        assert_refused(external(tmp_path / "in", location), tmp_path, "outside the model's folder")
    (tmp_path / "in" / "w.bin").symlink_to(secret)
    assert_refused(external(tmp_path / "in"), tmp_path, "links outside")


@pytest.mark.parametrize("kind", ["Split", "OneHot"])
def test_a_long_operand_that_shape_inference_reads_stays_in_the_model(kind, tmp_path):
    ones, parts = ",".join("1" * 128), ",".join(f"p{index}" for index in range(128))
    operand, node = {
        "Split": ("int64[128]", f"{parts} = Split(x, k)"),
        "OneHot": ("int64[1,128]", "p0 = OneHot(k, depth, x)"),
    }[kind]
    model = parse_model(
        f"""g (float[N] x) => (float y) <float[4] w = {{1,2,3,4}}, int64 depth = {{4}},
        {operand} k = {{{ones}}}> {{ {node} t = Mul(p0, w) y = ReduceSum<keepdims=0>(t) }}""",
        opset=13 if kind == "Split" else 9,
    )
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.bin")
    onnx.save(model, source := tmp_path / "m.onnx")
    result = optimize_file(source, tmp_path / "out.onnx", Settings(verify={"enabled": False}))
    assert result.files == ["out.onnx"]
    open_session(tmp_path / "out.onnx")


def test_two_models_share_their_data(tmp_path):
    WEIGHT.tofile(tmp_path / "w.bin")
    for name in ("a.onnx", "b.onnx"):
        assert assert_verified(external(tmp_path, name=name), tmp_path).bytes_before > WEIGHT.nbytes
    assert (tmp_path / "w.bin").read_bytes() == WEIGHT.tobytes()


@pytest.mark.parametrize("blobs", ["models--o--n/blobs", "blobs/ab"])
def test_a_hugging_face_snapshot(blobs, tmp_path):
    snapshot = tmp_path / "models--o--n/snapshots/0123/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to(external(tmp_path / "models--o--n/blobs", name="1a"))
    (tmp_path / blobs).mkdir(parents=True, exist_ok=True)
    WEIGHT.tofile(tmp_path / blobs / "2b")
    (snapshot / "w.bin").symlink_to(tmp_path / blobs / "2b")
    assert_verified(snapshot / "m.onnx", tmp_path)


@pytest.mark.parametrize("name", ["M.ONNX", "modèle final [1].onnx", "v1.2.onnx"])
def test_names_and_read_only_sources(name, tmp_path):
    source = external(tmp_path / "ìn put", "./poids é.bin", name)
    WEIGHT.tofile(source.parent / "poids é.bin")
    for path in (*source.parent.iterdir(), source.parent):
        path.chmod(0o555)
    assert assert_verified(source, tmp_path).files[-1] == name
    source.parent.chmod(0o755)


def test_sources_are_never_written_to(tmp_path):
    WEIGHT.tofile(tmp_path / "w.bin")
    for output in (source := external(tmp_path), tmp_path / "w.bin"):
        with pytest.raises(ConfigError, match="choose another output"):
            optimize_file(source, output, Settings(), REGISTRY)


def test_a_copy_of_an_earlier_result_keeps_its_data_when_it_is_the_source(tmp_path):
    WEIGHT.tofile(tmp_path / "w.bin")
    data, _ = assert_verified(external(tmp_path), tmp_path).files
    model = onnx.load(output := tmp_path / "out/m.onnx", load_external_data=False)
    model.graph.node[0].CopyFrom(text_model("y = Identity(x)").graph.node[0])
    (copy := output.with_name("copy.onnx")).write_bytes(model.SerializeToString())
    assert optimize_file(copy, output, Settings(), REGISTRY).files == ["m.onnx"]
    assert output.with_name(data).read_bytes() == WEIGHT.tobytes()


def stale():
    model = text_model("a = Identity(x)  s = Shape(a)  b = Reshape(x, s)  y = Neg(b)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [7]))
    return model


ODD_MODELS = {
    "unsorted": lambda: text_model("y = Neg(b)  b = Abs(a)  a = Identity(x)"),
    "opset 7": lambda: text_model("a = Identity(x)  y = Neg(a)", 7),
    "stale value_info": stale,
    "an input as output": lambda: parse_model("g (float[N, 2] x) => (float[?, ?] x) {}"),
    "functions": nested,
    "sparse": sparse,
    "ZipMap": zip_map,
    "long domain name": lambda: parse_model("""
        <ir_version: 8, opset_import: ["ai.onnx" : 17]>
        g (float[N] x) => (float[N] y) { a = Identity(x)  y = Neg(a) }"""),
}


@pytest.mark.parametrize("kind", ODD_MODELS)
def test_an_odd_model_is_optimized_and_verified(kind, tmp_path):
    onnx.save(ODD_MODELS[kind](), tmp_path / "m.onnx")
    assert_verified(tmp_path / "m.onnx", tmp_path)
    open_session(tmp_path / "out" / "m.onnx")


def test_a_pipeline_of_scikit_learn_operators(tmp_path):
    model = parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 2]>
        g (float[N, 1] age, string[N, 1] city) => (string[N] label, seq(map(string, float)) odds) {
            code = ai.onnx.ml.LabelEncoder <keys_strings = ["Oslo", "Lima"], values_floats = [1.0, -2.0]> (city)
            both = Concat <axis = 1> (age, code)
            same = Identity(both)
            label, scores = ai.onnx.ml.LinearClassifier <classlabels_strings = ["no", "yes"],
                coefficients = [1.0, 2.0, -1.0, 0.5], intercepts = [0.0, 0.1]> (same)
            odds = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (scores)
        }""")  # noqa: E501
    onnx.save(model, tmp_path / "m.onnx")
    assert assert_verified(tmp_path / "m.onnx", tmp_path).nodes_after == 4
    feeds = {"age": np.float32([[1]]), "city": np.array([["Oslo"]])}
    _, odds = open_session(tmp_path / "out" / "m.onnx").run(None, feeds)
    assert odds[0]["no"] == 3


def test_an_opset_from_the_future_is_kept_and_unverified(tmp_path):
    onnx.save(text_model("a = Identity(x)  y = Neg(a)", 99), tmp_path / "m.onnx")
    result = optimize(tmp_path / "m.onnx", tmp_path)
    assert (result.status, result.verification, result.nodes_after) == ("done", "unverified", 2)
    assert "Opset 99" in result.verification_reason


@pytest.mark.parametrize(
    ("last", "cause"), [("Neg", "expand to more than 1,000,000"), ("own.F0", "calls itself")]
)
def test_functions_that_expand_past_the_limit_are_refused(last, cause, tmp_path):
    onnx.save(doubling(24, last), source := tmp_path / "m.onnx")
    assert_refused(source, tmp_path, cause)


def test_functions_that_expand_within_the_limit_are_accepted(tmp_path):
    onnx.save(doubling(4), source := tmp_path / "m.onnx")
    assert_verified(source, tmp_path)


def test_limits(tmp_path, monkeypatch):
    def nest(levels):
        body = "v0 = Neg(x)"
        for n in range(levels):
            then, other = f"t () => (float[N] v{n}) {{ {body} }}", f"e () => (float[N] w{n})"
            other += f" {{ w{n} = Abs(x) }}"
            body = f"v{n + 1} = If(c) <then_branch = {then}, else_branch = {other}>"
        model = parse_model(f"g (float[N] x, bool c) => (float[N] v{levels}) {{ {body} }}")
        onnx.save(model, tmp_path / f"{levels}.onnx")
        return tmp_path / f"{levels}.onnx"

    assert_refused(nest(load.MAX_NESTING + 1), tmp_path, "nested more deeply")
    assert_verified(nest(load.MAX_NESTING), tmp_path / "deep")
    monkeypatch.setattr(load, "MAX_NODES", 4)
    assert_refused(nest(2), tmp_path, "5 nodes exceed the limit of 4")
