"""Running `NAME.sharded/` on Ray, with one actor for each rank."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from graphmill.engine import Array, ConfigError, ModelError
from graphmill.jobs.executors.ray.rank_actor import RankActor
from graphmill.jobs.executors.ray.session import ray_session
from graphmill.plugins.layout.manifest import Manifest, stage_file

__all__ = ["ShardedModel", "open_sharded"]

_CHUNK_BYTES = 32 << 20


class ShardedModel:
    """A model whose ranks are loaded and waiting. Get one from `open_sharded`."""

    def __init__(self, manifest: Manifest, actors: Sequence[Any], timeout_s: float) -> None:
        self._manifest, self._actors, self._timeout_s = manifest, actors, timeout_s
        self._lock, self._runs = threading.Lock(), 0

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The model's outputs by name, whole. Calls from several threads take turns."""
        dims, tiles = self._manifest.scatter(inputs)
        with self._lock:
            self._runs += 1
            ranks = zip(self._actors, tiles, strict=True)
            calls = [actor.run.remote(self._runs, own, dims) for actor, own in ranks]
            try:
                return self._manifest.gather(_results(calls, self._timeout_s), dims)
            except BaseException:
                for actor in self._actors:  # the others would wait for the one that failed
                    actor.abandon.remote(self._runs)
                raise


@contextmanager
def open_sharded(
    folder: str | os.PathLike[str],
    *,
    address: str | None = None,
    threads: int = 1,
    timeout_s: float = 600,
) -> Iterator[ShardedModel]:
    """Load each rank of `folder` into an actor with `threads` CPUs, spread over the nodes.

    The files are sent to the actors, so only this process needs to see them. `timeout_s` bounds
    each wait: for free CPUs, for loading, and for a run.
    """
    folder = Path(folder)
    manifest = Manifest.read(folder)
    ranks = manifest.grid.devices
    for path in (folder / stage_file(rank, stage) for rank in ranks for stage in manifest.stages):
        if not path.is_file():
            raise ModelError(f"{path} is missing")
    with ray_session(address, cpus=len(ranks) * threads), ExitStack() as stack:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        room = sum(int(node["Resources"].get("CPU", 0) // threads) for node in nodes)
        if room < len(ranks):
            raise ConfigError(
                f"{folder} has {len(ranks)} ranks, but the cluster has CPUs for {room} "
                f"at {threads} each"
            )
        group = ray.util.placement_group([{"CPU": threads}] * len(ranks), strategy="SPREAD")
        stack.callback(ray.util.remove_placement_group, group)  # which ends the actors too
        if not group.wait(timeout_s):
            raise TimeoutError(f"the cluster had no free CPUs for {len(ranks)} ranks")
        remote = ray.remote(RankActor)
        places = (PlacementGroupSchedulingStrategy(group, rank) for rank in ranks)
        actors: list[Any] = [
            remote.options(num_cpus=threads, max_concurrency=3, scheduling_strategy=place).remote()
            for place in places
        ]
        for rank, actor in enumerate(actors):
            for path in sorted((folder / stage_file(rank, 0)).parent.glob("*.onnx*")):
                with path.open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        _results([actor.append.remote(path.name, chunk)], timeout_s, rank)
        loads = [a.load.remote(manifest, rank, actors, threads) for rank, a in enumerate(actors)]
        _results(loads, timeout_s)
        yield ShardedModel(manifest, actors, timeout_s)


def _results(calls: Sequence[Any], timeout_s: float, first_rank: int = 0) -> list[Any]:
    """Each rank's answer, or the first failure as soon as it happens."""
    import ray

    pending, answers, deadline = list(calls), {}, time.monotonic() + timeout_s
    while pending:
        done, pending = ray.wait(pending, timeout=max(deadline - time.monotonic(), 0))
        rank = first_rank + calls.index((done or pending)[0])
        if not done:
            raise TimeoutError(f"rank {rank} did not answer within {timeout_s:g} s")
        try:
            answers[done[0]] = ray.get(done[0])
        except ray.exceptions.RayTaskError as error:
            raise ModelError(f"rank {rank}: {' '.join(str(error.cause).split())}") from None
        except ray.exceptions.RayError as error:
            raise ConnectionError(f"rank {rank} was lost ({type(error).__name__})") from error
    return [answers[call] for call in calls]
