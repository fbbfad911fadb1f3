"""The functions that run in Ray's worker processes."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray

from graphmill.jobs.executors.ray.private_head import USER_HOME
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.spec.job import Limits
from graphmill.jobs.spec.plugin_files import unpack
from graphmill.jobs.state.queue import Record
from graphmill.jobs.stores import use_plugin_files
from graphmill.jobs.worker.children import ForkServer
from graphmill.jobs.worker.entry import Assignment, work
from graphmill.jobs.worker.isolation import Isolator


@dataclass(frozen=True)
class Plugins:
    """A job's plugin files in Ray's object store. A worker fetches them only once."""

    digest: str
    contents: Any
    """An object reference."""


_servers: dict[str | None, ForkServer] = {}
_resources = ExitStack()


def do_assignment(assignment: Assignment, plugins: Plugins | None) -> Record | None:
    return work(assignment, _fork_server(plugins))


def describe_node(plugins: Plugins | None) -> Any:
    """Start this worker's fork server, and return its versions and its plugins' faults."""
    with scratch_folder() as scratch:
        isolator = Isolator(_fork_server(plugins))
        return isolator.call({"call": "describe"}, Limits(), scratch, lambda: None)


def _fork_server(plugins: Plugins | None) -> ForkServer:
    """This worker's fork server, which is reused until a run has other plugins."""
    if home := os.environ.get(USER_HOME):  # credentials and caches are there
        os.environ["HOME"] = home
    if (key := plugins.digest if plugins else None) not in _servers:
        _servers.clear()
        _resources.close()
        files = []
        if plugins:
            files = unpack(ray.get(plugins.contents), _resources.enter_context(scratch_folder()))
        use_plugin_files(files)
        _servers[key] = ForkServer(files)
        _resources.callback(_servers[key].close)
    return _servers[key]
