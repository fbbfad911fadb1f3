"""One rank of a sharded model, as a Ray actor. Ranks send their pieces straight to each other."""

import ctypes
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from graphmill.engine import ModelError
from graphmill.jobs.scratch import scratch_folder
from graphmill.plugins.layout.executor import Pieces, Rank, Tiles
from graphmill.plugins.layout.manifest import Manifest, stage_file
from graphmill.plugins.layout.placement import Array, Dims


class RankActor:
    """`run` takes one of the actor's threads, and `deliver` and `abandon` arrive on the others."""

    def __init__(self) -> None:
        self._files = ExitStack()
        self._folder = self._files.enter_context(scratch_folder())
        self._mail: dict[tuple[int, int], Pieces] = {}
        """By run and round."""
        self._abandoned = 0
        self._news, self._running = threading.Condition(), threading.Lock()

    def append(self, name: str, chunk: bytes) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(chunk)

    def load(self, manifest: Manifest, rank: int, peers: Sequence[Any], threads: int) -> None:
        with self._files:
            sessions = {
                stage: serving_session(self._folder / Path(stage_file(rank, stage)).name, threads)
                for stage in manifest.stages
            }
        self._rank, self._peers = Rank(manifest, rank, sessions.__getitem__), peers
        sessions.pop(None, None)  # the rank now has its own copy of the shared weights
        # Loading frees as much as it keeps, and glibc would hold on to all of it.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def run(self, run: int, inputs: Tiles, dims: Dims) -> Tiles:
        with self._running:
            steps, pieces = self._rank.run(inputs, dims), None
            for number in count():
                try:
                    exchange = next(steps) if pieces is None else steps.send(pieces)
                except StopIteration as end:
                    results: Tiles = end.value
                    break
                for peer, piece in exchange.sends.items():
                    self._peers[peer].deliver.remote(run, number, self._rank.rank, piece)
                pieces = self._collect(run, number, len(exchange.senders))
        return results

    def deliver(self, run: int, number: int, sender: int, piece: Array) -> None:
        with self._news:
            if run > self._abandoned:
                self._mail.setdefault((run, number), {})[sender] = piece
                self._news.notify_all()

    def abandon(self, run: int) -> None:
        with self._news:
            self._abandoned = max(self._abandoned, run)
            self._mail = {key: pieces for key, pieces in self._mail.items() if key[0] > run}
            self._news.notify_all()

    def _collect(self, run: int, number: int, senders: int) -> Pieces:
        with self._news:
            while len(self._mail.get((run, number), ())) < senders:
                if run <= self._abandoned:
                    raise ModelError("the run was abandoned")
                self._news.wait()
            return self._mail.pop((run, number), {})


def serving_session(path: Path, threads: int) -> Any:
    """Optimized, unlike verification's. With no arena, as each stage would keep its own."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
