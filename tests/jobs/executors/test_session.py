"""Joining a cluster that does not answer, and the private names of Ray that we rely on."""

import ast
import socket
import threading
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

import graphmill.jobs
from graphmill.jobs.executors.ray import internals, session
from graphmill.jobs.executors.ray.session import ray_session


@pytest.fixture(params=["127.0.0.1:{}", "ray://127.0.0.1:{}"])
def dead_address(request):
    with socket.socket() as reserved:  # bound, and so nobody else's, but not listening
        reserved.bind(("127.0.0.1", 0))
        yield request.param.format(reserved.getsockname()[1])


def test_the_wait_for_a_cluster_is_told_and_ends_at_its_limit_or_when_stopped(dead_address):
    notes, stop = [], threading.Event()
    with pytest.raises(ConnectionError, match=f"cannot join the Ray at {dead_address}: .*refused"):
        ray_session(dead_address, wait_s=0).__enter__()
    stop.set()
    with pytest.raises(InterruptedError):
        ray_session(dead_address, note=notes.append, stop=stop).__enter__()
    assert len(notes) == 1 and notes[0].startswith(
        f"waiting up to 2m for the Ray at {dead_address}"
    )


def imports_from_ray(file):
    for node in ast.walk(ast.parse(Path(file).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "ray":
            yield from ((node.module, alias.name) for alias in node.names)


@pytest.mark.parametrize("failures", [0, 2, 3])
def test_a_private_ray_gets_three_tries_to_start(failures, monkeypatch):
    heads = [mock.Mock() for _ in range(min(failures + 1, 3))]
    for number, head in enumerate(heads):
        answer = ConnectionError("Ray did not start") if number < failures else "127.0.0.1:1"
        head.connection.recv.return_value = answer
    monkeypatch.setattr(session, "Child", mock.Mock(side_effect=heads))
    with ExitStack() as stack:
        if failures == 3:
            stack.enter_context(pytest.raises(ConnectionError, match="Ray did not start"))
        assert session._start_head(stack, {}, 1, threading.Event()) == "127.0.0.1:1"
        assert [head.end.call_count for head in heads] == [1] * failures + [0]
    assert [head.end.call_count for head in heads] == [1] * len(heads)


def test_the_private_names_exist_and_only_one_module_imports_any():
    for module, name in imports_from_ray(internals.__file__):
        assert hasattr(import_module(module), name) or import_module(f"{module}.{name}")
    files = Path(graphmill.jobs.__file__).parent.rglob("*.py")
    users = {f.name for f in files for used in imports_from_ray(f) if "._" in ".".join(used)}
    assert users == {"internals.py"}


def test_ray_keeps_to_loopback_when_told_though_it_is_imported_already(monkeypatch):
    import ray.util

    monkeypatch.setattr(socket, "socket", None)  # finding any other address takes a socket
    with internals.loopback_and_new_token():
        assert ray.util.get_node_ip_address() == "127.0.0.1"
