"""Exporting metrics: over HTTP with a health check, to a file, or to a Pushgateway."""

import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import unquote, urlsplit

from prometheus_client import CollectorRegistry, exposition
from prometheus_client.exposition import choose_encoder

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Result
from graphmill.engine.settings import parse_options
from graphmill.jobs.metrics.families import Families
from graphmill.jobs.metrics.recorder import Recorder
from graphmill.jobs.redaction import redact
from graphmill.jobs.spec.outlets import Outlets, split_address, without_login
from graphmill.jobs.state.runs import ModelResult, Run, last_runs

DEADLINE_S = 10.0
"""The longest that an outlet may hold up the end of a run."""

_log = logging.getLogger(__name__)
Health = Callable[[], dict[str, Any]]
"""Returns JSON data, in which `healthy` decides the HTTP status."""


@contextmanager
def exporting(
    outlets: Outlets, fleet: str, state: str | None = None, jobs: Collection[str] = ()
) -> Iterator[Recorder]:
    """Yield the observer that records a run. A failure to export is only a warning."""
    families = Families()
    recorder = Recorder(families, fleet)

    def show_stored_run(own: Run | None = None) -> None:
        if state:
            with suppress(OSError, ConfigError):
                stored = next(iter(last_runs(state, 1, jobs)), None)
                if not own or own.partial or (stored and stored.id == own.id):
                    recorder.show_last(stored)

    show_stored_run()  # so that a run that breaks off does not erase when the last one finished
    with ExitStack() as stack:
        if outlets.listen:
            try:
                stack.enter_context(serving(outlets.listen, families.registry))
            except OSError as error:
                _log.warning("metrics are not served: %s", error)
        try:
            yield recorder
        except Exception:
            recorder.broke_off()
            raise
        finally:
            if recorder.run:  # the stored one also has the models that this run left out
                show_stored_run(recorder.run)
            if outlets.file:
                _attempt(partial(_write, outlets.file, families.registry), outlets.file)
            if outlets.pushgateway:
                push = partial(_push, outlets.pushgateway, families.registry, fleet)
                _attempt(push, without_login(outlets.pushgateway))


def export_one(outlets: dict[str, str], optimize: Callable[[], Result]) -> Result:
    """Optimize a single file as a run of one model."""
    with exporting(parse_options(Outlets, outlets, "metrics"), "default") as recorder:
        started_at = time.time()
        recorder.queue_changed(0, 1, 0.0)
        result = optimize()
        model = ModelResult(**dict(result), name=Path(result.source).name, attempts=1)
        recorder.finished(model)
        recorder.ended(
            Run(id="", output="", started_at=started_at, finished_at=time.time(), models=[model])
        )
    return result


def _attempt(send: Callable[[], None], where: str) -> None:
    """Send with a deadline. Socket timeouts would not cover DNS, a slow reply or a hung mount."""
    faults = [f"no answer in {DEADLINE_S:g} s"]

    def guarded() -> None:
        try:
            send()
            faults.clear()
        except Exception as error:
            faults[0] = getattr(error, "strerror", None) or str(error)

    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    thread.join(DEADLINE_S)
    for fault in faults:
        _log.warning("%s", redact(f"metrics did not reach {where}: {fault}"))


def _write(file: str, registry: CollectorRegistry) -> None:
    path = Path(file).expanduser()
    if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout
        with path.open("ab" if not path.is_file() else "wb") as stream:
            stream.write(exposition.generate_latest(registry))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    exposition.write_to_textfile(str(path), registry)


def _push(url: str, registry: CollectorRegistry, fleet: str) -> None:
    parts = urlsplit(url)
    handler: Callable[..., Callable[[], None]] = exposition.default_handler
    if parts.username is not None:
        user, password = unquote(parts.username), unquote(parts.password or "")
        handler = partial(exposition.basic_auth_handler, username=user, password=password)
    # A run that could not read its state adds to the gateway's figures, and replaces none.
    known = registry.get_sample_value("graphmill_last_run_timestamp_seconds", {"fleet": fleet})
    send = exposition.pushadd_to_gateway if known is None else exposition.push_to_gateway
    send(without_login(url), "graphmill", registry, {"fleet": fleet}, DEADLINE_S, handler)


@contextmanager
def serving(
    address: str,
    registry: CollectorRegistry,
    health: Health = lambda: {"healthy": True},
    wait_for_metrics: Callable[[], None] = lambda: None,
) -> Iterator[str]:
    """Answer at /metrics and /healthz, and yield the URL. Raises OSError if it cannot listen."""
    host, port = split_address(address)

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                wait_for_metrics()
                encode, kind = choose_encoder(self.headers.get("Accept", ""))
                self._reply(200, kind, encode(registry))
            elif path == "/healthz":
                state = health()
                body = json.dumps({"version": 1, **state}).encode()
                self._reply(200 if state["healthy"] else 503, "application/json", body)
            else:
                self._reply(404, "text/plain", b"See /metrics and /healthz\n")

        def _reply(self, status: int, kind: str, body: bytes) -> None:
            with suppress(OSError):  # the client has left
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingTCPServer):  # not HTTPServer, which asks DNS for its own name
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise OSError(f"cannot listen on {address}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}"
        finally:
            server.shutdown()
