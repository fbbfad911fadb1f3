"""The caller's side of a sharded model: starting its ranks, and running it."""

import os
import secrets
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.engine import Array, ModelError, StartWorkers, Workers, atomic_write
from graphmill.plugins.layout.executor import Tiles
from graphmill.plugins.layout.manifest import Manifest, stage_file
from graphmill.plugins.layout.placement import Dims
from graphmill.plugins.layout.serving.transport import Mailbox
from graphmill.plugins.layout.serving.worker import Caller, RankWorker

_CHUNK_BYTES = 8 << 20
_STOP_WAIT_S = 1
RunRanks = Callable[[Sequence[Tiles], Dims], list[Tiles]]


class ShardedModel:
    """A model whose ranks are loaded and waiting."""

    def __init__(self, manifest: Manifest, run_ranks: RunRanks) -> None:
        self._manifest, self._run_ranks, self._lock = manifest, run_ranks, threading.Lock()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The model's outputs by name, whole. Calls from several threads take turns."""
        dims, tiles = self._manifest.scatter(inputs)
        with self._lock:
            results = self._run_ranks(tiles, dims)
        return self._manifest.gather(results, dims)


@contextmanager
def serve_sharded(
    start_workers: StartWorkers,
    folder: str | os.PathLike[str],
    *,
    address: str | None = None,
    threads: int = 1,
    timeout_s: float = 600,
) -> Iterator[ShardedModel]:
    """Load each rank of `folder` into a worker with `threads` CPUs, spread over the nodes.

    The files are sent to the workers, so only this process needs to see them. `timeout_s` bounds
    each wait: for free CPUs, for loading, and for a run.
    """
    folder = Path(folder)
    manifest = Manifest.read(folder)
    ranks, secret = manifest.grid.devices, secrets.token_hex(32)
    for path in (folder / stage_file(rank, stage) for rank in ranks for stage in manifest.stages):
        if not path.is_file():
            raise ModelError(f"{path} is missing")
    started = start_workers(
        RankWorker, len(ranks), address=address, cpus=threads, timeout_s=timeout_s
    )
    with started as workers, ExitStack() as stack:
        for rank in ranks:
            _send_files(workers, rank, (folder / stage_file(rank, 0)).parent, timeout_s)
        loads = {r: workers.submit(r, "load", manifest, r, threads, secret) for r in ranks}
        addresses = _results(loads, timeout_s)
        serving = {rank: workers.submit(rank, "serve", addresses) for rank in ranks}
        if workers.host is None:
            _results({0: workers.submit(0, "become_relay", addresses, timeout_s)}, timeout_s)
            yield ShardedModel(manifest, partial(_relay, workers, serving, timeout_s))
            return
        caller = Caller(stack.enter_context(Mailbox(workers.host, secret)), addresses, timeout_s)
        stack.callback(wait, serving.values(), _STOP_WAIT_S)
        stack.callback(caller.stop)
        yield ShardedModel(manifest, partial(caller.run, watch=partial(_raise_failure, serving)))


def write_outputs(outputs: Mapping[str, Any], path: Path) -> None:
    """Write an .npz file. numpy.savez will not do, since it cannot take an array named `file`."""
    with atomic_write(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in outputs.items():
            if not isinstance(array, np.ndarray):
                raise ModelError(f"output {name!r} is not a tensor, so .npz cannot hold it")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype(str) if array.dtype == object else array)


def _send_files(workers: Workers, rank: int, folder: Path, timeout_s: float) -> None:
    for path in sorted(folder.glob("*.onnx*")):
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                _results({rank: workers.submit(rank, "append", path.name, chunk)}, timeout_s)


def _relay(
    workers: Workers,
    serving: Mapping[int, Future[Any]],
    timeout_s: float,
    inputs: Sequence[Tiles],
    dims: Dims,
) -> list[Tiles]:
    """Run by way of rank 0's worker, for a caller that the ranks cannot reach."""
    _raise_failure(serving)
    call: Future[list[Tiles]] = workers.submit(0, "relay", inputs, dims)
    wait([call, *serving.values()], timeout_s + _STOP_WAIT_S, return_when="FIRST_COMPLETED")
    _raise_failure(serving)
    if not call.done():
        raise TimeoutError(f"rank 0 did not answer within {timeout_s:g} s")
    if isinstance(call.exception(), ConnectionError):  # this call may learn of the loss first
        _raise_failure({0: call})
    return call.result()


def _results(calls: Mapping[int, Future[Any]], timeout_s: float) -> list[Any]:
    """Each rank's answer, or the first failure as soon as it happens."""
    wait(calls.values(), timeout_s, FIRST_EXCEPTION)
    _raise_failure(calls)
    for rank in (rank for rank, call in calls.items() if not call.done()):
        raise TimeoutError(f"rank {rank} did not answer within {timeout_s:g} s")
    return [call.result() for call in calls.values()]


def _raise_failure(calls: Mapping[int, Future[Any]]) -> None:
    for rank, call in calls.items():
        if call.done() and (error := call.exception()):
            if isinstance(error, ConnectionError):
                raise ConnectionError(f"rank {rank} was lost ({error})")
            raise ModelError(f"rank {rank}: {' '.join(str(error).split())}")
