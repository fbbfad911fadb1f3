"""Types for options that users type as text: a size, a list of names, a file."""

import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, NonNegativeInt

_SIZE = re.compile(r"(\d*\.?\d+)\s*(?:([kmgtpe])(i?))?b?", re.IGNORECASE | re.ASCII)
_IN_BRACKETS = re.compile(r"""\[([^][]*|["'].*["'])\]""")
_IS_FILE = "graphmill.engine.File"


def parse_size(text: str) -> int:
    """Return the bytes in `4096`, `1.5GB`, `512 KiB`, or Kubernetes' `4Gi` and `500M`.

    Anything else raises ValueError, `1,5GB` included: the comma could be read in two ways.
    """
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"expected a size such as 500MB, 1.5GB or 4GiB, not {text!r}")
    number, prefix, binary = match.groups()
    power = "kmgtpe".index(prefix.lower()) + 1 if prefix else 0
    return round(Fraction(number) * int((1024 if binary else 1000) ** power))


def _from_text(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


Size = Annotated[NonNegativeInt, BeforeValidator(_from_text)]
"""An option that takes bytes, or text such as `64MiB`."""


def split_commas(value: Any) -> Any:
    """Turn text such as `a, b` into a list, and leave anything else as it is."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def read_names(value: Any) -> Any:
    if isinstance(value, str) and (listed := _IN_BRACKETS.fullmatch(value.strip())):
        value = [name.strip("\"'") for name in split_commas(listed[1])]
    items = [value] if type(value) is int else split_commas(value)
    if not isinstance(items, list | tuple):
        return value
    return [str(item) if type(item) is int else item for item in items if item != ""]


Names = Annotated[tuple[str, ...], BeforeValidator(read_names)]
"""An option that takes a list, or text with commas. `ctx.select` matches them as glob patterns."""

File = Annotated[Path, _IS_FILE]
"""An option that names a file or folder to read. `File | None` and `tuple[File, ...]` work too. A
job resolves it from its own folder, and redoes a model when it changes. Up to 4 MiB are sent to the
workers; put more where they can read it, such as in a bucket."""


def file_options(options: type[BaseModel]) -> list[str]:
    """The names of the options that hold a `File`, or a list of them."""

    def holds_file(annotation: Any) -> bool:
        return annotation == _IS_FILE or any(map(holds_file, get_args(annotation)))

    fields = options.model_fields
    return [name for name, field in fields.items() if holds_file(field.rebuild_annotation())]
