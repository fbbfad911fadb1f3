"""Patterns over file names, read as .gitignore reads them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

WILDCARD = re.compile(r"[*?[]")


class Patterns:
    """`*`, `?` and `[a-z]` stay within a folder and `**` crosses any number.

    A pattern with a slash before its end starts at the top; any other matches at every depth.
    One that matches a folder matches all that is in it.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._paths: set[tuple[str, ...]] = set()
        self._globs: list[tuple[str, ...]] = []
        for pattern in patterns:
            parts = tuple(part for part in pattern.split("/") if part not in ("", "."))
            if "/" not in pattern.rstrip("/"):
                self._globs.append(("**", *parts))
                continue
            self._paths.add(parts)  # a name may contain a bracket
            if WILDCARD.search(pattern):
                self._globs.append(parts)

    def match(self, name: str) -> bool:
        parts = tuple(name.split("/"))
        if self._paths and any(parts[:end] in self._paths for end in range(len(parts) + 1)):
            return True
        return any(_starts_with(parts, glob) for glob in self._globs)


def _starts_with(parts: tuple[str, ...], glob: tuple[str, ...]) -> bool:
    reached = {0}
    for piece in glob:
        if piece == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {
                at + 1
                for at in reached
                if at < len(parts) and (parts[at] == piece or fnmatchcase(parts[at], piece))
            }
        if not reached:
            return False
    return True
