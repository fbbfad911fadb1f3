"""Match file names against patterns in the syntax of .gitignore."""

import re
from collections.abc import Callable, Iterable

from pathspec import PathSpec

from graphmill.engine.errors import ConfigError
from graphmill.jobs.stores.base import folders_above

WILDCARD = re.compile(r"[*?[]")


class Patterns:
    """A list of patterns. A name matches if it, or a folder above it, matches any of them.

    `*`, `?` and `[a-z]` stay within a folder, and `**` crosses any number of folders. A pattern
    with a slash before its end starts at the top; any other matches at every depth. Unlike in
    .gitignore, `!`, `#` and the backslash are ordinary characters.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        # Each pattern also counts as a literal name, since a name may contain a bracket. Looking
        # those up in sets keeps a list of thousands of models cheap.
        self._paths: set[str] = set()
        self._parts: set[str] = set()
        self._globs: list[Callable[[str], bool]] = []
        for pattern in patterns:
            path = "/".join(part for part in pattern.split("/") if part not in ("", "."))
            from_top = "/" in pattern.rstrip("/") or not path
            (self._paths if from_top else self._parts).add(path)
            if WILDCARD.search(path):
                self._globs.append(_compile(f"/{path}" if from_top else f"**/{path}", pattern))

    def match(self, name: str) -> bool:
        return (
            not self._parts.isdisjoint(name.split("/"))
            or not self._paths.isdisjoint([name, *folders_above(name)])
            or any(matches(name) for matches in self._globs)
        )


def _compile(glob: str, as_typed: str) -> Callable[[str], bool]:
    glob = glob.replace("\\", "\\\\")
    try:  # without the second line, `a/*` would leave out what is in the folder `a/b`
        return PathSpec.from_lines("gitignore", [glob, f"{glob}/"], backend="simple").match_file
    except (re.error, ValueError) as error:
        raise ConfigError(f"the pattern {as_typed!r} is not valid: {error}") from None
