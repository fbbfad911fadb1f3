"""How a plugin's command runs code on several machines without knowing the cluster."""

from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Workers(Protocol):
    """Objects of one class, each in a process of its own."""

    @property
    def host(self) -> str | None:
        """The IP address at which the workers reach this process, or None if they cannot."""

    def submit(self, index: int, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of one worker. A worker can be in two calls at once.

        The future raises what the method raised, or ConnectionError if the worker is lost.
        """


class StartWorkers(Protocol):
    """The function that `click.pass_obj` gives a plugin's command.

    `with start_workers(kind, count, address=, cpus=, timeout_s=)` yields `Workers`: `count` objects
    of the class `kind` in processes on the cluster. Each is made as `kind(host, folder)`, with its
    node's IP address and a temporary folder.
    """

    def __call__(
        self, kind: type, count: int, *, address: str | None, cpus: int, timeout_s: float
    ) -> AbstractContextManager[Workers]:
        """Start `count` objects of `kind` with `cpus` each, spread over the cluster at `address`.

        Each is made as `kind(host, folder)`, with its node's IP address and a temporary folder.
        """
