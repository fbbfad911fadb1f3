"""The two faults that users are told about in one line, without a traceback."""

import difflib
from collections.abc import Iterable


class ConfigError(Exception):
    """The call, its settings or the job file is wrong, whichever model it is used on."""


class ModelError(Exception):
    """This model cannot be optimized, and trying again would not help.

    A pass raises it to fail the model; any other exception only rolls that pass back.
    """


class WrongResultError(ModelError):
    """The result differs from its source."""


class UnverifiedError(ModelError):
    """The result could not be verified, and the settings require it."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> ConfigError:
    """The error for a misspelt name, with the nearest right one."""
    choices = sorted(known)
    if close := difflib.get_close_matches(name, choices, n=1):
        return ConfigError(f"unknown {kind} {name!r}; did you mean {close[0]!r}?")
    return ConfigError(f"unknown {kind} {name!r}; choose from: {', '.join(choices) or 'none'}")
