"""The workers that plugins' commands start, as Ray actors in one placement group."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.jobs.executors.ray.session import ray_session
from graphmill.jobs.scratch import scratch_folder


@dataclass(frozen=True)
class RayWorkers:
    host: str | None
    actors: Sequence[Any]

    def submit(self, index: int, method: str, *arguments: Any) -> Future[Any]:
        import ray

        future = Future[Any]()

        def settle(call: Future[Any]) -> None:
            try:
                future.set_result(call.result())
            except ray.exceptions.RayTaskError as error:
                future.set_exception(error.cause)
            except Exception as error:
                future.set_exception(ConnectionError(type(error).__name__))

        self.actors[index].call.remote(method, *arguments).future().add_done_callback(settle)
        return future


class _Actor:
    def __init__(self, kind: type) -> None:

        self._scratch = scratch_folder()  # a later run removes it once this process has ended
        self._worker = kind(_node_address(), self._scratch.__enter__())

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)


@contextmanager
def start_workers(
    kind: type, count: int, *, address: str | None, cpus: int, timeout_s: float
) -> Iterator[RayWorkers]:
    """Implements `StartWorkers`. Without an address it starts a private Ray."""
    with ray_session(address, cpus=count * cpus), ExitStack() as stack:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        room = sum(int(node["Resources"].get("CPU", 0) // cpus) for node in nodes)
        if room < count:
            raise ConfigError(
                f"{count} processes are needed, but the cluster has CPUs for {room} at {cpus} each"
            )
        group = ray.util.placement_group([{"CPU": cpus}] * count, strategy="SPREAD")
        stack.callback(ray.util.remove_placement_group, group)  # which ends the actors too
        if not group.wait(timeout_s):
            raise TimeoutError(f"the cluster had no free CPUs for {count} processes")
        remote = ray.remote(_Actor)
        places = (PlacementGroupSchedulingStrategy(group, index) for index in range(count))
        actors = [
            remote.options(num_cpus=cpus, max_concurrency=2, scheduling_strategy=place).remote(kind)
            for place in places
        ]
        yield RayWorkers(_node_address(), actors)


def _node_address() -> str | None:
    """This node's IP address, or None outside the cluster, behind a `ray://` address."""
    util: Any = import_module("ray.util")
    return None if util.client.ray.is_connected() else str(util.get_node_ip_address())
