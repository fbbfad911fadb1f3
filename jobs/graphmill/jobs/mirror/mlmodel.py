"""What Graphmill knows of a model that MLflow has saved: its `MLmodel` file and requirements."""

from collections.abc import Iterator
from typing import Any

import yaml

FILE = "MLmodel"
REQUIREMENTS = "requirements.txt"
OWN_FILES = (FILE, REQUIREMENTS, "constraints.txt", "conda.yaml", "python_env.yaml")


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
