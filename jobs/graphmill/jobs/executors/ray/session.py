"""Join a Ray cluster, or start a private Ray that talks to nothing outside this machine."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from urllib.parse import urlsplit

from graphmill.engine.runtime.child import Child
from graphmill.jobs.executors.ray.internals import loopback_and_new_token
from graphmill.jobs.redaction import redact
from graphmill.jobs.wording import duration_text

CONNECT_S = 120.0
"""The longest wait for a cluster to answer."""
_START_S, _START_TRIES = 600.0, 3
_RETRY_S = 1.0
_END_S = 10.0
_CLIENT_PORT = 10001

_log = logging.getLogger("graphmill")
_lock = threading.Lock()
_session = ExitStack()
_users = 0
_is_private = False


@contextmanager
def ray_session(
    address: str | None = None,
    cpus: int | None = None,
    *,
    wait_s: float = CONNECT_S,
    note: Callable[[str], None] = _log.warning,
    stop: threading.Event | None = None,
) -> Iterator[None]:
    """Connect this process to the Ray at `address` or RAY_ADDRESS, or else to a private one.

    Sessions nest, across threads too, and a Ray that the caller has initialized is used as it is.
    Raises ConnectionError if the cluster does not answer in `wait_s`, and InterruptedError if
    `stop` is set before it does.
    """
    global _users, _is_private
    stop = stop or threading.Event()
    with _lock:
        if not _users and not _is_connected():
            address = address or os.environ.get("RAY_ADDRESS") or "local"
            if address == "local":
                _session.enter_context(_private_ray(cpus, stop))
            else:
                _join(address, wait_s, note, stop)
                _session.callback(_disconnect)
            _is_private = address == "local"
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _is_private = False
                _session.close()


def has_cluster(address: str | None) -> bool:
    """Whether the user has named a Ray to use, or has connected to one already."""
    return _is_connected() or bool(address or os.environ.get("RAY_ADDRESS"))


def is_private() -> bool:
    """Whether this process is connected to a Ray that it started for itself."""
    return _is_private


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _join(address: str, wait_s: float, note: Callable[[str], None], stop: threading.Event) -> None:
    """Connect, and try again while the cluster is unreachable, as when its head restarts."""
    deadline, limit, has_told = time.monotonic() + wait_s, duration_text(wait_s), False
    while True:
        try:
            _check_reachable(address)
            return _connect(address)
        except Exception as error:  # Ray's errors share no base
            reason = " ".join(redact(str(error)).split())
            is_refused = "authenticat" in reason.lower()  # Ray Client's error has no type for it
            is_passing = isinstance(error, OSError) and not is_refused and address != "auto"
            if not is_passing or time.monotonic() >= deadline:
                raise ConnectionError(f"cannot join the Ray at {address}: {reason}") from error
        if not has_told:
            note(f"waiting up to {limit} for the Ray at {address}: {reason}")
            has_told = True
        if stop.wait(_RETRY_S):
            raise InterruptedError


def _check_reachable(address: str) -> None:
    """Raise OSError if nothing listens there. Ray would wait in silence, and ignore signals."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if port := parts.port or (_CLIENT_PORT if parts.scheme == "ray" else None):
        socket.create_connection((parts.hostname, port), timeout=2).close()


@contextmanager
def _private_ray(cpus: int | None, stop: threading.Event) -> Iterator[None]:
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on every system
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with ExitStack() as stack:
        with _environment(settings):
            address = _start_head(stack, settings, cpus, stop)
            stack.enter_context(loopback_and_new_token())
            try:
                _connect(address)
            except Exception as error:  # Ray's errors share no base
                raise ConnectionError(f"Ray did not start: {redact(str(error))}") from error
        stack.callback(_disconnect)
        yield


def _start_head(
    stack: ExitStack, settings: Mapping[str, str], cpus: int | None, stop: threading.Event
) -> str:
    """Start a head that ends with `stack`, and return its address.

    Ray gives up if one of its agents takes 15 s to start, which happens on a busy machine.
    """
    deadline, tries = time.monotonic() + _START_S, 0
    while True:
        with ExitStack() as attempt:
            head = Child(f"{__package__}.private_head", settings, subprocess.DEVNULL)
            attempt.callback(head.end, _END_S)
            head.connection.send(cpus)
            import_module("ray")  # while the head starts
            try:
                address = _address_of(head, stop, deadline)
            except ConnectionError as error:
                if (tries := tries + 1) == _START_TRIES or time.monotonic() > deadline:
                    raise
                _log.warning("%s; trying again", str(error).rstrip("."))
            else:
                stack.push(attempt.pop_all())
                return address


def _address_of(head: Child, stop: threading.Event, deadline: float) -> str:
    while not head.connection.poll(0.1):
        if stop.is_set():
            raise InterruptedError
        if time.monotonic() > deadline:
            raise ConnectionError(f"Ray did not start in {duration_text(_START_S)}")
    try:
        answer: str | ConnectionError = head.connection.recv()
    except EOFError:
        raise ConnectionError(f"Ray did not start: status {head.status(wait=True)}") from None
    if isinstance(answer, ConnectionError):
        raise answer
    return answer


def _connect(address: str) -> None:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings(action="ignore"):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except BaseException:
        ray.shutdown()
        raise
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray has put its own there


def _disconnect() -> None:
    sys.modules["ray"].shutdown()


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
