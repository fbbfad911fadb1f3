"""Which files go out with a model."""

import json

import pytest

TRITON = """
default_model_filename: "fast.engine"
sequence_batching { state [{ initial_state: { data_file: "start" } }] }
model_operations { op_library_filename: "/models/r/libs/ops.so" }
parameters: { key: "EXECUTION_ENV_PATH", value: {string_value: "$$TRITON_MODEL_DIRECTORY/env"} }
parameters: { key: "intra_op_thread_count", value: {string_value: "1"} }
"""
MODULES = [
    {"path": "", "type": "custom_st.Transformer"},
    {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
    {"path": "../other", "type": "sentence_transformers.models.Dense"},
]
MLMODEL = """flavors:
  python_function: {code: code, artifacts: {table: {path: artifacts/table.bin}}}
saved_input_example_info: {artifact_path: input_example.json}
"""

# Each case has its models, its configurations, the other files that go out, and those that stay.
CASES = {
    "look-alikes": (
        "m",
        {},
        "tokens.txt vocab.json imagenet_classes.txt m_labels.txt m.onnx.json m.labels.txt m.yaml",
        "user_tokens.json slack_tokens.txt tokens.json customer_labels.csv m.requests.json "
        "m.apikey.txt m.env.yaml m.samples.json user_dict.txt",
    ),
    "sherpa-onnx": ("tiny-encoder", {}, "tiny-tokens.txt", "auth-tokens.txt"),
    "triton": (
        "r/1/model",
        {"r/config.pbtxt": TRITON, "r/configs/big.pbtxt": "output { label_filename: 'keys.txt' }"},
        "r/initial_state/start r/batchstrategy.so r/1/batchstrategy.so r/libs/ops.so r/keys.txt "
        "r/1/fast.engine r/env/bin/activate",
        "r/initial_state/old r/libs/old.so r/1/notes.txt",
    ),
    "triton without configurations": (
        "repo/r/1/model",
        {},
        "repo/pre/1/model.py repo/pre/1/table.bin repo/gpu/2/model.plan repo/r/batchstrategy.so",
        "repo/pre/notes.txt runs/first/3/model.pt",
    ),
    "folders that go whole": (
        "samples/t/1/model",
        {"py/config.pbtxt": "", "samples/t/config.pbtxt": "", "sk/MLmodel": ""},
        "py/1/id_to_label.json py/1/hf_tokenizer.py py/1/tokens.txt sk/model.pkl",
        "py/1/id_rsa py/1/private_key_2.txt py/1/user_tokens.json py/1/samples.json "
        "samples/t/samples/labels.txt sk/input_example.json",
    ),
    "sentence-transformers": (
        "s/onnx/model",
        {
            "s/modules.json": json.dumps(MODULES),
            "s/tokenizer_config.json": '{"auto_map": {"AutoTokenizer": [null, "words.Fast"]}}',
        },
        "s/2_Dense/config.json s/2_Dense/model.safetensors s/custom_st.py s/words.py",
        "s/model.safetensors s/3_Dense/config.json s/train.py other/file",
    ),
    "paddleocr": (
        "ocr/rec",
        {"ocr/inference.yml": "\ufeffPostProcess:\r\n  character_dict_path: ./ocr/plates.txt\r\n"},
        "ocr/ppocr_keys_v1.txt ocr/en_dict.txt ocr/ppocrv5_latin_dict.txt ocr/plates.txt",
        "ocr/train_list.txt",
    ),
    "mlflow": (
        "f/model",
        {"f/MLmodel": MLMODEL},
        "f/conda.yaml f/requirements.txt f/code/wrapper.py f/artifacts/table.bin",
        "f/input_example.json f/serving_input_example.json f/artifacts/log.csv",
    ),
    "damaged configurations": (
        "m",
        {"modules.json": "[{", "config.json": "[1]", "MLmodel": "{", "inference.yml": "\0"},
        "",
        "2_Dense/config.json train.py notes.txt",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_known_and_named_files_go_out_and_no_others(local, case):
    model, configurations, taken, left = CASES[case]
    local.add(model)
    for name, text in (dict.fromkeys(f"{taken} {left}".split(), "text") | configurations).items():
        local.write(name, text)
    assert local.run() == {model: "done"}
    assert local.files() == {f"{model}.onnx", *configurations, *taken.split()}


def test_no_pattern_takes_samples(local):
    local.add("m")
    for name in ("m.samples.json", "samples.txt", "samples.tar.gz", "samples/a.log", "notes.txt"):
        local.write(name)
    local.run(sources={"path": "source", "companions": "*"})
    assert local.files() == {"m.onnx", "notes.txt"}
