"""What Graphmill knows of a model that MLflow has saved: its `MLmodel` file and requirements."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from posixpath import basename, dirname, join
from typing import Any

import yaml

from graphmill.engine.errors import ConfigError
from graphmill.engine.runtime.target import DEFAULT_VERSION
from graphmill.jobs.mirror.interface import DYNAMIC, Interface, Tensor

FILE = "MLmodel"
REQUIREMENTS = ("requirements.txt", "constraints.txt")
OWN_FILES = (FILE, *REQUIREMENTS, "conda.yaml", "python_env.yaml")

_RUNTIME = re.compile(r"(?im)^\s*onnxruntime(?:[-_](?:gpu|openvino|directml))?\s*([=~<>!][^;#\n]*)")
_BOUND = re.compile(r"([=~<>!]+)\s*(\d+)\.(\d+)(?:\.(\d+))?")


def describes(name: str, model: str) -> bool:
    return name == join(dirname(model), FILE)


def oldest_runtime(requirements: bytes) -> str | None:
    """The onnxruntime that a result must load in, if pip's `requirements` limit its version."""
    lowest, highest = [], []
    for limits in _RUNTIME.findall(requirements.decode("utf-8-sig", errors="replace")):
        for operator, major, minor, patch in _BOUND.findall(limits):
            if operator.startswith("<"):
                is_excluded = operator == "<" and not int(patch or 0)
                highest.append((int(major), max(0, int(minor) - is_excluded)))
            elif operator != "!=":
                lowest.append((int(major), int(minor)))
    versions = lowest or [version for version in highest if version < DEFAULT_VERSION]
    return "{}.{}".format(*min(versions)) if versions else None


def check(
    name: str, file: Path, model: str, before: Interface, after: Interface, may_rewrite: bool
) -> str | None:
    """Bring the signature in `file` up to date, or else return a warning or raise ConfigError."""
    if not (updated := with_signature(file.read_bytes(), basename(model), before, after)):
        return None
    if may_rewrite:
        file.write_bytes(updated)
        return None
    remedy = "register the result with mlflow-output://, or exclude that file"
    if before.inputs.keys() != after.inputs.keys():  # MLflow would refuse every request
        raise ConfigError(f"the signature in {name} has the source's inputs; {remedy}")
    return f"the signature in {name} describes the source; {remedy}"


def with_signature(content: bytes, model: str, before: Interface, after: Interface) -> bytes | None:
    """The file with a signature for the edited interface, or None if its own still holds."""
    description = _description(content)
    signature = description.get("signature")
    if not isinstance(signature, dict) or model not in _strings(description.get("flavors")):
        return None
    sides = {"inputs": (before.inputs, after.inputs), "outputs": (before.outputs, after.outputs)}
    updated = dict(signature)
    for side, (old, new) in sides.items():
        specs = json.loads(signature.get(side) or "[]") if old != new else []
        if specs and (new_specs := _specs(specs, old, new)) != specs:
            updated[side] = json.dumps(new_specs)
    if updated == signature:
        return None
    return yaml.safe_dump(description | {"signature": updated}).encode()


def _specs(
    specs: list[dict[str, Any]], old: Mapping[str, Tensor], new: Mapping[str, Tensor]
) -> list[dict[str, Any]]:
    """Describe the `new` tensors. What the user wrote stays, where it is still true."""
    if any("tensor-spec" not in spec for spec in specs):  # the columns of a table
        if old.keys() == new.keys():
            return specs
        specs = []
    given = {spec.get("name") or next(iter(old), ""): spec for spec in specs}
    updated = []
    for name, tensor in new.items():
        spec = given.get(name) if len(new) == 1 or "name" in given.get(name, ()) else None
        spec = spec or {"type": "tensor", "name": name, "tensor-spec": {"dtype": tensor.dtype}}
        shape = spec["tensor-spec"].get("shape", [])
        if not shape or len(shape) != len(tensor.shape):
            shape = list(tensor.shape) or shape or [DYNAMIC]
        else:
            shape = [n if m == DYNAMIC else m for n, m in zip(shape, tensor.shape, strict=True)]
        updated.append(spec | {"tensor-spec": spec["tensor-spec"] | {"shape": shape}})
    return updated


def files_named(content: bytes) -> Iterator[str]:
    """Yield the text in the flavors, which includes their files and folders.

    The input example is named elsewhere. It is a request, and MLflow loads a model without it.
    """
    return _strings(_description(content).get("flavors"))


def _description(content: bytes) -> dict[str, Any]:
    try:
        description = yaml.safe_load(content)
    except yaml.YAMLError:
        return {}
    return description if isinstance(description, dict) else {}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
