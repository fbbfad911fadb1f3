"""Joining a Ray cluster, or starting a Ray that talks to nothing outside this machine."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from graphmill.jobs.redaction import redact
from graphmill.jobs.scratch import scratch_folder, sweep

_USER_HOME = "GRAPHMILL_USER_HOME"
_LONGEST_TEMP_PATH = 20  # Ray's sockets lie deep below it, and their paths end at 107 bytes
_OBJECT_STORE_BYTES = 256 << 20  # by default it takes 30% of memory, and we send no weights

_lock = threading.Lock()
_session = ExitStack()
_users = 0
_is_own = False


@contextmanager
def ray_session(address: str | None = None, cpus: int | None = None) -> Iterator[None]:
    """Connect this process to the Ray at `address` or RAY_ADDRESS, or else to one of its own.

    Sessions nest, across threads too, and a Ray that the caller has initialized is used as it is.
    Our own Ray ends with the thread that started it, so the first session must end last.
    """
    global _users, _is_own
    with _lock:
        if not _users and not _is_connected():
            address = address or os.environ.get("RAY_ADDRESS")
            own = address in (None, "", "local")
            _session.enter_context(_own_ray(cpus) if own else _connection(address=address))
            _is_own = own
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _is_own = False
                _session.close()


def has_cluster(address: str | None) -> bool:
    """Whether a session with this address would use a Ray that it does not start."""
    return _is_connected() or bool(address or os.environ.get("RAY_ADDRESS"))


def is_private() -> bool:
    """Whether this process is connected to a Ray that it started for itself."""
    return _is_own


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def _own_ray(cpus: int | None) -> Iterator[None]:
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
    with scratch_folder(parent) as home, ExitStack() as stack:
        # Only this file keeps Ray from asking the clouds' metadata addresses where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        private = {
            "HOME": str(home),
            _USER_HOME: str(Path.home()),
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": os.pathsep.join(sys.path),  # so that workers find the plugins that we do
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on every system
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        stack.callback(sweep)  # what workers left, if they were stopped
        with _environment(private):
            stack.enter_context(_private_settings())
            stack.enter_context(
                _connection(
                    address="local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _temp_dir=str(home),
                )
            )
        yield


@contextmanager
def _private_settings() -> Iterator[None]:
    """Ray reads its token and the loopback switch once, and may have run here before."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
        AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _connection(**options: Any) -> Iterator[None]:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:  # Ray's errors share no base
            reason = " ".join(redact(str(error)).split())
            raise ConnectionError(f"no Ray at {options['address']}: {reason}") from error
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray has put its own there
        yield
    finally:
        ray.shutdown()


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
