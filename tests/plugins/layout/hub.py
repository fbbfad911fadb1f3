"""Real models, as they are published."""

import pytest

MODELS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def download(name):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(*MODELS[name])
    except Exception as error:  # the hub's client has errors of many bases
        pytest.skip(f"cannot download {name}: {error}")
