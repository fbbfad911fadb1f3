"""The process that holds one rank."""

import ctypes
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphmill.engine import Target
from graphmill.plugins.layout.executor import Rank, Tiles
from graphmill.plugins.layout.manifest import Manifest, stage_file
from graphmill.plugins.layout.placement import Dims
from graphmill.plugins.layout.serving.protocol import Caller, Responder
from graphmill.plugins.layout.serving.transport import Address, Mailbox


class RankWorker:
    """Its methods are called in their order here."""

    def __init__(self, host: str, folder: Path) -> None:
        self._host, self._folder = host, folder

    def append(self, name: str, chunk: bytes) -> None:
        """Receive a part of one of the rank's files."""
        with (self._folder / name).open("ab") as file:
            file.write(chunk)

    def load(self, manifest: Manifest, rank: int, threads: int, secret: str) -> Address:
        """Open the stages, and return the address at which the rank listens."""
        paths = {n: self._folder / Path(stage_file(rank, n)).name for n in manifest.stages}
        sessions: dict[int | None, Any] = {}

        def session(stage: int | None) -> Any:
            if stage is None:  # it runs once, and the rank keeps what it gives
                return Target().open(paths.pop(None))
            return sessions[stage]

        self._rank = Rank(manifest, rank, session)
        # Loading takes several times a file's size, so the largest go first, while there is room.
        for stage in sorted(paths, key=lambda stage: -paths[stage].stat().st_size):
            _release_freed_memory()
            sessions[stage] = Target(threads=threads).open(paths[stage], "stage")
        _release_freed_memory()
        shutil.rmtree(self._folder)
        self._secret, self._mailbox = secret, Mailbox(self._host, secret)
        return self._mailbox.address

    def serve(self, addresses: Sequence[Address]) -> None:
        """Take part in runs until the caller says stop."""
        with self._mailbox:
            Responder(self._mailbox, addresses, self._rank).serve()

    def become_relay(self, addresses: Sequence[Address], timeout_s: float) -> None:
        """Stand in for a caller that the ranks cannot reach."""
        self._relay = Caller(Mailbox(self._host, self._secret), addresses, timeout_s)

    def relay(self, inputs: Sequence[Tiles], dims: Dims) -> list[Tiles]:
        return self._relay.run(inputs, dims)


def _release_freed_memory() -> None:
    """Loading frees as much as it keeps, and glibc would hold on to all of it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
