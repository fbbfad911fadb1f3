"""The part of a record that says what we have published for a model, now and before."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from graphmill.engine.result import Result
from graphmill.jobs.state.stored import Stored, digest_of
from graphmill.jobs.stores.base import IN_REGISTRY

_REPRODUCER = re.compile(r"\.fault-\d+\.zip$")

Kind = Literal["optimized", "source", "adopted"]
"""Where a version came from: the engine, a plain copy of the source, or someone else's file."""


class Origin(Stored):
    """Which job mirrors a file, from where and to where."""

    job: str = ""
    """The job's identity, which is empty in records of format 1."""
    root: str = ""
    path: str = ""
    """The file's name in the source at `root`."""
    folders: tuple[int, ...] = ()
    """The inodes of the local folders above it, nearest first. Unmounting a disk changes them."""
    mount: str = ""
    """The nearest of those folders that is on a disk of its own, if any."""
    output: str = ""
    """Empty for the output beside the state, so that the two can be moved together."""
    target: str = ""
    """The file's name in the output."""
    variant: str = ""
    companions: tuple[str, ...] = ()
    """The names in the output of the files that are served with this model."""
    parts: tuple[str, ...] = ()
    """Those of the models that answer a request together with it, as a decoder does."""

    @property
    def source(self) -> str:
        return f"{self.root.rstrip('/')}/{self.path}"


class File(Stored):
    digest: str = ""
    """Of the content. Records of format 1 have it only for companions."""
    size_bytes: int = 0
    mode: int | None = None
    stamp: str = ""
    """What the output showed for the file once it was written."""


class Version(Stored):
    """One state of a model in the output."""

    number: int = 0
    kind: Kind = "optimized"
    published_at: float = 0.0
    files: dict[str, File]
    """By name in the output. The graph comes last."""
    companions: dict[str, File] = Field(default_factory=dict)
    """Those that stood beside it. They are noted when the version is replaced."""
    source_digest: str = ""
    result: Result | None = None
    recipe: str = ""
    settings: str = ""
    """The digests that its `Recipe` had. They are empty if release 0.2 or earlier made it."""

    @property
    def fingerprint(self) -> str:
        return digest_of({name: file.digest for name, file in self.files.items()})

    def is_intact(self, stamps: Mapping[str, str]) -> bool:
        """Whether an output with these stamps holds all its files as they were written."""
        return all(f.stamp in (stamps.get(name), IN_REGISTRY) for name, f in self.files.items())


class OwnedFiles(Stored):
    """All the files that belong to one record, in the output and in the state."""

    current: Version | None = None
    """What the output holds."""
    staged: Version | None = None
    """A result that waits in the state for the models with which it shares companions."""
    history: tuple[Version, ...] = ()
    """Earlier versions, the latest first."""
    pinned: bool = False
    rolled_back_to: Version | None = None
    """What a rollback has pinned, with its companions. The archive keeps it while the pin lasts."""
    is_rolling_back: bool = False
    """Whether that rollback is still under way, or was interrupted."""
    writing: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The digests that a publication is about to write, so that we know them after a crash."""
    superseded: dict[str, File] = Field(default_factory=dict)
    """Files of replaced versions that are yet to be removed."""
    load_time_s: float | None = None
    """How long a reader may take to load the model, and so may still need the superseded files."""

    @property
    def files(self) -> dict[str, File]:
        return self.current.files if self.current else {}

    @property
    def next_number(self) -> int:
        return 1 + max((version.number for version in self.versions()), default=0)

    @property
    def is_retired(self) -> bool:
        """Whether the current version is in the history too, because it is being replaced."""
        numbers = [version.number for version in self.versions()]
        return self.current is not None and numbers[0] in numbers[1:]

    def names(self) -> set[str]:
        """Every name in the output that may hold a file of ours."""
        return {*self.files, *self.superseded, *self.writing}

    def versions(self) -> Iterator[Version]:
        return filter(None, (self.current, *self.history))

    def archived(self) -> set[str]:
        """The digests that must stay in the archive."""
        kept = filter(None, (self.staged, self.rolled_back_to, *self.history))
        return {file.digest for v in kept for file in (*v.files.values(), *v.companions.values())}


def trim_history(
    history: Sequence[Version], count: int, parts: Sequence[OwnedFiles]
) -> tuple[Version, ...]:
    """Keep `count` versions. The first to go are those that a later one has rebuilt.

    Otherwise a few rebuilds of one model, as after drift or upgrades, would push the previous
    model out. `parts` are the files of all that is rolled back together, this model's among them.
    """

    def made_from(number: int) -> list[object]:
        return [
            (
                v.source_digest,
                v.settings or v.fingerprint,
                {n: f.digest for n, f in v.companions.items()},
            )
            for part in parts
            for v in part.history
            if v.number == number
        ]

    kept = [*history]
    while len(kept) > count:
        origins = [made_from(version.number) for version in kept]
        rebuilt = [at for at, origin in enumerate(origins) if origin in origins[:at]]
        del kept[rebuilt[-1] if rebuilt else -1]
    return tuple(kept)


def from_format_2(holdings: OwnedFiles) -> OwnedFiles:
    """Migrate a record whose results' files included reproducers, which can hold a request.

    They leave every version, so that no rollback restores one, and the next run removes them.
    """

    def clean(version: Version) -> Version:
        files = {n: file for n, file in version.files.items() if not _REPRODUCER.search(n)}
        return version.replace(files=files)

    served = {name: file for name, file in holdings.files.items() if _REPRODUCER.search(name)}
    return holdings.replace(
        current=holdings.current and clean(holdings.current),
        staged=holdings.staged and clean(holdings.staged),
        history=tuple(map(clean, holdings.history)),
        superseded=holdings.superseded | served,
    )


def from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Migrate a record in which the commit listed its files by their stamps."""
    commit, source = record.get("commit") or {}, record.get("source", "")
    path = next(iter(commit.get("read", {})), source.rpartition("/")[2])
    origin = Origin(root=source.removesuffix(f"/{path}"), path=path, target=record["name"])
    current = None
    if written := commit.get("written"):
        done = commit["result"]["status"] == "done"
        digest = commit.get("digest", "")
        known = digest if done and record.get("companion") else ""
        current = Version(
            number=1,
            published_at=record.get("updated_at", 0.0),
            files={name: File(digest=known, stamp=stamp) for name, stamp in written.items()},
            source_digest=digest if done else "",
            result=commit["result"] if done else None,
        )
    superseded = {name: File(stamp=stamp) for name, stamp in commit.get("superseded", {}).items()}
    holdings = OwnedFiles(current=current, superseded=superseded)
    return {**record, "origin": origin, "holdings": holdings}
