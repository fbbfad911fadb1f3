"""Lay out a result as an MLflow model: its files, and an MLmodel file that describes them."""

import platform
import uuid
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from posixpath import basename, dirname
from typing import Any

import yaml

# Keys of the source's MLmodel that identify it, or that no longer hold for the result.
_OF_THE_SOURCE = ("artifact_path", "model_id", "model_size_bytes", "run_id", "utc_time_created")
_EXAMPLE = "saved_input_example_info"


def assemble(name: str, files: Mapping[str, Path], folder: Path) -> None:
    """Fill `folder` with links to `files`. Those beside the model `name` stand at its top."""
    prefix = f"{dirname(name)}/".lstrip("/")
    contents: dict[str, Path | str] = {
        file.removeprefix(prefix) if file.startswith(prefix) else f"extra_files/{file}": path
        for file, path in files.items()
    }
    if isinstance(original := contents.get("MLmodel"), Path):
        description = yaml.safe_load(original.read_bytes())  # keeps the signature and environment
    else:
        description = _default_description()
        contents = _default_environment() | contents
    description = {key: value for key, value in description.items() if key not in _OF_THE_SOURCE}
    if description.get(_EXAMPLE, {}).get("artifact_path") not in contents:
        description.pop(_EXAMPLE, None)
    description["model_uuid"] = uuid.uuid4().hex
    if "onnx" in (flavors := description.get("flavors", {})):
        for flavor in flavors.keys() & {"onnx", "python_function"}:
            flavors[flavor]["data"] = basename(name)
    contents["MLmodel"] = yaml.safe_dump(description)
    for file, content in contents.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            (folder / file).symlink_to(content.absolute())
        else:
            (folder / file).write_text(content, "utf-8")


def _default_description() -> dict[str, Any]:
    return {
        "flavors": {
            "onnx": {"onnx_version": metadata.version("onnx")},
            "python_function": {
                "loader_module": "mlflow.onnx",
                "python_version": platform.python_version(),
                "env": {"virtualenv": "python_env.yaml"},
            },
        }
    }


def _default_environment() -> dict[str, Path | str]:
    """Ask for the runtime that the result was verified with."""
    pins = [f"{name}=={metadata.version(name)}\n" for name in ("onnx", "onnxruntime")]
    environment = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
    return {
        "requirements.txt": "".join(["mlflow\n", *pins]),
        "python_env.yaml": yaml.safe_dump(environment),
    }
