"""Run demo.yaml and write its report. Without the hub, use the CNNs that come with onnx."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import hf_hub_download

JOB = Path(__file__).with_name("demo.yaml")
ROOT = JOB.parents[2]
OUTPUT = os.path.relpath(ROOT / "demo-output")
OFFLINE_MODELS = ("resnet50", "inception_v1", "shufflenet", "squeezenet")


def graphmill(*arguments: str) -> int:
    print("$ graphmill", *arguments, file=sys.stderr, flush=True)
    return subprocess.call([sys.executable, "-m", "graphmill", *arguments])


def main() -> int:
    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "config.json", force_download=True)
    except Exception as error:  # the client's network errors share no base class
        print(
            f"The Hugging Face hub cannot be reached ({type(error).__name__}), so the demo runs on "
            "the ResNet and its kin that come with the onnx package.",
            file=sys.stderr,
        )
        spec = find_spec("onnx")
        assert spec and spec.origin
        folder = Path(spec.origin).parent / "backend/test/data/light"
        models = [str(folder / f"light_{name}.onnx") for name in OFFLINE_MODELS]
        status = graphmill("optimize", *models, "-o", OUTPUT, "--measure", "--executor", "ray")
    else:
        status = graphmill("run", os.path.relpath(JOB))
    return status or graphmill("report", OUTPUT, "-o", f"{OUTPUT}.html")


if __name__ == "__main__":
    sys.exit(main())
