"""A result against the Triton configuration or the MLflow files that go out with it."""

import json

import pytest
import yaml

from graphmill.jobs import load_job
from graphmill.jobs.mirror import mlmodel, triton
from graphmill.jobs.mirror.interface import Interface, Tensor
from graphmill.jobs.planning.inventory import Inventory

TINY = Interface({"x": Tensor("float32", [-1, 32])}, {}, {"y0": Tensor("float32", [-1, 32])})


def config(x="dims: 32", y="dims: 32", more="max_batch_size: 4"):
    sides = {"input": x and f'name: "x" {x}', "output": y and f'name: "y0" {y}'}
    typed = {side: f"data_type: TYPE_FP32 {text}" for side, text in sides.items() if text}
    listed = (f"{side} [{{ {text} }}]" for side, text in typed.items())
    return "\n".join(['backend: "onnxruntime"', more, *listed])


# Whether Triton 2.51 with its onnxruntime backend loads `tiny_model` under each configuration.
VERDICTS = {
    config(): True,
    config(x="", y=""): True,
    config(x="dims: [3, 32]", y="dims: [-1, 32]", more=""): True,
    config(y="dims: [4, 8] reshape { shape: 32 }"): True,
    config(y=""): True,
    config(x="dims: [3, 32]", y="dims: [3, 32]", more=""): False,
    config(y="dims: -1"): False,
    config(x="dims: -1"): False,
    config(x="dims: [1, 32]"): False,
    config(x="dims: 32 allow_ragged_batch: true"): False,
    config().replace("TYPE_FP32", "TYPE_FP16", 1): False,
    config().replace('"y0"', '"y"'): False,
    config().replace('"x"', '"input"'): False,
}


@pytest.mark.parametrize("text", VERDICTS, ids=range(len(VERDICTS)))
def test_a_configuration_is_judged_as_triton_judges_it(text):
    reason = triton.mismatch("r/config.pbtxt", text.encode(), "r/1/model.onnx", TINY)
    assert (reason is None) == VERDICTS[text], reason


def test_a_result_that_triton_would_refuse_stays_back(local):
    local.add("r/1/model")
    local.write("r/config.pbtxt", config())
    local.run()
    served = local.contents()
    assert local.run(dims={"N": 1}) == {"r/1/model": "config"}
    assert "the input 'x' has the shape [1, 32], not [-1, 32]" in local.last.models[0].error
    assert local.contents() == served

    local.write("r/config.pbtxt", config(x="dims: [1, 32]", y="dims: [1, 32]", more=""))
    assert local.run(dims={"N": 1}) == {"r/1/model": "done"}
    served = local.contents()
    local.write("r/config.pbtxt", config())
    assert local.run(dims={"N": 1}) == {"r/1/model": "config"}
    assert local.contents() == served


def test_only_the_file_that_triton_loads_is_checked(local):
    local.add("r/1/model")
    local.add("r/1/helper")
    local.add("r/2/model.onnx/model", data="weights")
    local.add("py/1/model")
    local.write("r/configs/big.pbtxt", config())
    local.write("py/config.pbtxt", config().replace("onnxruntime", "python"))
    outcome = local.run(outputs="a0")
    refused = {name for name, cause in outcome.items() if cause == "config"}
    assert refused == {"r/1/model", "r/2/model.onnx/model"}


def test_a_checksum_of_the_source_fails_the_result(local):
    local.add("r/1/model")
    agent = 'name: "checksum" parameters { key: "MD5:1/model.onnx" value: "0" }'
    local.write("r/config.pbtxt", f"model_repository_agents {{ agents [{{ {agent} }}] }}")
    assert local.run() == {"r/1/model": "config"}


def test_a_fault_that_the_source_has_too_is_a_warning(local):
    local.add("r/1/model")
    local.write("r/config.pbtxt", config(y="dims: 31"))
    assert local.run() == {"r/1/model": "done"}
    assert "Triton refuses the source too" in local.last.models[0].passes[0].warnings[0]


@pytest.mark.parametrize(
    ("requirements", "version"),
    [
        ("mlflow==3.1\nonnx==1.16.0\nonnxruntime==1.17.3\n", "1.17"),
        ("\ufeffONNXRuntime_GPU >= 1.22, <2  # not 1.9\r\n", "1.22"),
        ("onnxruntime==1.19.2; python_version<'3.10'\nonnxruntime~=1.23.0", "1.19"),
        ("onnxruntime<1.18", "1.17"),
        ("onnxruntime<=1.18,!=1.16.0", "1.18"),
        ("onnxruntime<1.30", None),
        ("onnxruntime\nonnxruntime-extensions==0.13.0\n# onnxruntime==1.10", None),
    ],
)
def test_the_oldest_runtime_that_requirements_allow(requirements, version):
    assert mlmodel.oldest_runtime(requirements.encode()) == version


@pytest.mark.parametrize(
    ("keys", "target"),
    [
        ({}, "standard==1.17"),
        ({"goal": "size"}, "onnxruntime==1.17"),
        ({"target": "onnxruntime"}, "onnxruntime==1.17"),
        ({"target": "onnxruntime==1.24"}, "onnxruntime==1.24"),
    ],
)
def test_an_mlflow_models_requirements_set_the_targets_version(local, keys, target):
    for folder in ("saved", "plain"):
        local.add(f"{folder}/model")
        local.write(f"{folder}/requirements.txt", "onnxruntime==1.17.3")
    local.write("saved/MLmodel")
    tasks = Inventory(load_job(local.job(**keys))).models
    targets = {name: task.recipe.terms.target for name, task in tasks.items()}
    assert targets == {"saved/model.onnx": target, "plain/model.onnx": keys.get("target")}


def spec(shape, dtype="float32", **name):
    return {"type": "tensor", "tensor-spec": {"dtype": dtype, "shape": shape}, **name}


FIXED = {"x": Tensor("float32", [2, 32])}
COLUMNS = [{"type": "double", "name": f"c{n}"} for n in range(32)]


@pytest.mark.parametrize(
    ("given", "inputs", "wanted"),
    [
        ([spec([-1, -1], name="other")], TINY.inputs, None),
        ([spec([-1, 32], "float64")], FIXED, [spec([2, 32], "float64")]),
        (COLUMNS, FIXED, None),
        (COLUMNS, {"a0": Tensor("int64", [-1])}, [spec([-1], "int64", name="a0")]),
        (
            [spec([-1, 32])],
            {**TINY.inputs, "a0": Tensor("float32", [])},
            [spec([-1, 32], name="x"), spec([-1], name="a0")],
        ),
    ],
)
def test_a_signature_changes_only_where_an_edit_makes_it_false(given, inputs, wanted):
    file = {"flavors": {"onnx": {"data": "m.onnx"}}, "signature": {"inputs": json.dumps(given)}}
    content = yaml.safe_dump(file).encode()
    updated = mlmodel.with_signature(content, "m.onnx", TINY, TINY._replace(inputs=inputs))
    assert (updated and json.loads(yaml.safe_load(updated)["signature"]["inputs"])) == wanted
