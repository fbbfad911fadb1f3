"""Read a number of bytes as users type it."""

import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt

_SIZE = re.compile(r"(\d*\.?\d+)\s*(?:([kmgtpe])(i?))?b?", re.IGNORECASE | re.ASCII)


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
"""The type of an option that holds bytes. It takes a number, or text for `parse_size`."""
