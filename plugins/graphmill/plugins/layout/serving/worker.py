"""The process that holds one rank, and the messages of one run.

Every message is `[run, turn, sender, content]`. Runs are numbered by the caller. The turn is the
number of a round of exchange, or one of the words below.
"""

import ctypes
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from graphmill.engine import ModelError, Target
from graphmill.plugins.layout.executor import Pieces, Rank, Tiles
from graphmill.plugins.layout.manifest import Manifest, stage_file
from graphmill.plugins.layout.placement import Dims
from graphmill.plugins.layout.serving.transport import Address, Mailbox

_START, _STOP, _DONE, _FAILED = "start", "stop", "done", "failed"
_WATCH_INTERVAL_S = 0.1
_STOP_S = 1.0


class Caller:
    """Hands the ranks their inputs and collects their outputs."""

    def __init__(self, mailbox: Mailbox, addresses: Sequence[Address], timeout_s: float) -> None:
        self._mailbox, self._addresses, self._timeout_s = mailbox, addresses, timeout_s
        self._run = 0

    def run(
        self, inputs: Sequence[Tiles], dims: Dims, watch: Callable[[], None] = lambda: None
    ) -> list[Tiles]:
        """Each rank's outputs. While it waits it calls `watch`, which raises if a rank is lost."""
        self._run += 1
        for address, tiles in zip(self._addresses, inputs, strict=True):
            self._mailbox.send(address, [self._run, _START, self._mailbox.address, [tiles, dims]])
        results: dict[int, Tiles] = {}
        deadline = time.monotonic() + self._timeout_s
        while silent := [rank for rank in range(len(inputs)) if rank not in results]:
            watch()
            if (left_s := deadline - time.monotonic()) <= 0:
                # A rank that waits for a stuck one does not answer either, so all are named.
                ranks = " or ".join(map(str, silent))
                raise TimeoutError(f"rank {ranks} did not answer within {self._timeout_s:g} s")
            if message := self._mailbox.receive(min(left_s, _WATCH_INTERVAL_S)):
                run, turn, rank, content = message
                if run == self._run and turn == _FAILED:
                    raise ModelError(f"rank {rank}: {content}")
                if run == self._run:
                    results[rank] = content
        return [results[rank] for rank in range(len(inputs))]

    def stop(self) -> None:
        for address in self._addresses:
            self._mailbox.send(address, [self._run + 1, _STOP, None, None])
        deadline = time.monotonic() + _STOP_S
        while self._mailbox.is_sending and (left_s := deadline - time.monotonic()) > 0:
            self._mailbox.receive(left_s)


class _Superseded(Exception):
    """The caller has given up a run that failed or timed out, and has sent a new command."""


class Responder:
    """Takes one rank through each run that the caller starts."""

    def __init__(self, mailbox: Mailbox, addresses: Sequence[Address], rank: Rank) -> None:
        self._mailbox, self._addresses, self._rank = mailbox, addresses, rank
        self._pieces: dict[tuple[int, int], Pieces] = defaultdict(dict)
        """What has arrived, by run and round. Other ranks may be ahead of this one."""
        self._command: list[Any] | None = None

    def serve(self) -> None:
        while True:
            while self._command is None:
                self._file(self._mailbox.receive())
            (run, turn, sender, content), self._command = self._command, None
            if turn == _STOP:
                return
            caller: Address = tuple(sender)
            for key in [key for key in self._pieces if key[0] < run]:
                del self._pieces[key]
            try:
                self._mailbox.send(caller, [run, _DONE, self._rank.rank, self._run(run, *content)])
            except _Superseded:
                pass
            except Exception as error:  # onnxruntime's errors share no narrower base
                reason = " ".join(str(error).split())
                self._mailbox.send(caller, [run, _FAILED, self._rank.rank, reason])

    def _run(self, run: int, inputs: Tiles, dims: Dims) -> Tiles:
        steps, pieces = self._rank.run(inputs, dims), None
        for turn in count():
            try:
                exchange = next(steps) if pieces is None else steps.send(pieces)
            except StopIteration as end:
                results: Tiles = end.value
                break
            for peer, piece in exchange.sends.items():
                self._mailbox.send(self._addresses[peer], [run, turn, self._rank.rank, piece])
            # Nothing leaves while a stage runs, so our own pieces must be out before the next.
            while len(self._pieces[run, turn]) < len(exchange.senders) or self._mailbox.is_sending:
                self._file(self._mailbox.await_peer())
                if self._command is not None:
                    raise _Superseded
            pieces = self._pieces.pop((run, turn))
        return results

    def _file(self, message: list[Any] | None) -> None:
        if message is None:
            return
        run, turn, sender, content = message
        if isinstance(turn, int):
            self._pieces[run, turn][sender] = content
        else:
            self._command = message


class RankWorker:
    """One rank, as a worker. Its methods are called in the order in which they stand here."""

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
    """Return freed memory to the system. Loading frees a lot, and glibc would keep all of it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
