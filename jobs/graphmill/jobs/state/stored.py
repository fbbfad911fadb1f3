"""What all data in the state has in common."""

import hashlib
import json
import re
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from graphmill.engine.errors import ConfigError


class Stored(BaseModel):
    """Data that is kept in the state."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return self.model_copy(update=changes)


def digest_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def refuse_newer(content: bytes, location: str, newest: int = 1) -> None:
    """Raise if stored data that we cannot read is a later release's, rather than damaged."""
    if (version := re.match(rb'\{"version": ?(\d+)', content)) and int(version[1]) > newest:
        raise ConfigError(f"{location} was written by a newer Graphmill; upgrade this one")
