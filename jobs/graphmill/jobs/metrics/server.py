"""Serving metrics and a health check over HTTP."""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from graphmill.jobs.spec.outlets import split_address

Health = Callable[[], dict[str, Any]]
"""Returns JSON data, in which `healthy` decides the HTTP status."""


@contextmanager
def serving(
    address: str, registry: CollectorRegistry, health: Health = lambda: {"healthy": True}
) -> Iterator[str]:
    """Answer at /metrics and /healthz, and yield the URL. Raises OSError if it cannot listen."""
    host, port = split_address(address)

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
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
