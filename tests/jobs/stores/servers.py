"""Real storage servers on loopback, and a proxy in front of them that fails on request."""

import base64
import os
import socket
import struct
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from tests.jobs.fleet import wait_for
from tests.jobs.rig import require

S3_KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-real-one"}
AZURE_ACCOUNT, AZURE_KEY = "tester", base64.b64encode(b"not-a-real-one").decode()
ON_SERVERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("on_s3", "on_azure")]
"""The fixtures that give a bucket on a real server, with the proxy through which it is reached."""


def forget_clouds(patch, folder):
    """Keep the machine's own credentials, and every metadata address, out of a test."""
    prefixes = ("AWS_", "AZURE_", "BOTO_", "GOOGLE_")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        patch.delenv(name)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("AWS_METADATA_ENDPOINT", "http://127.0.0.1:9")  # obstore's own lookup
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        patch.setenv(name, str(folder / name.lower()))


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


@contextmanager
def running(command, port, folder, env):
    """Run a server until the block ends. The block begins once `port` answers."""
    log = folder / "server.log"
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), **env}
    with log.open("w") as file:
        server = psutil.Popen(command, env=env, cwd=folder, stdout=file, stderr=subprocess.STDOUT)

    def answers():
        assert server.poll() is None, log.read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(answers, timeout_s=420)
        yield port
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [server, *server.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


@contextmanager
def seaweedfs(folder):
    """An S3 server. It accepts S3_KEYS, and makes a bucket when the first file is written."""
    require("weed")
    parts = ("s3", "master", "volume", "filer")
    flags = [f"-{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = free_ports(len(flags))
    command = [
        *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
        *("-s3.port.iceberg=0", "-master.telemetry=false", "-volume.minFreeSpace=10MiB"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=100", "-master.peers=none"),
        *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
    ]
    try:
        with running(command, ports[0], folder, S3_KEYS) as port:
            yield port
    finally:
        for port in ports:  # the server's parts meet at sockets that are named after their ports
            for file in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                file.unlink()


def azurite(folder):
    """Microsoft's emulator of Azure Blob Storage, with the account AZURE_ACCOUNT."""
    require("azurite-blob")
    (port,) = free_ports(1)
    command = [
        *("azurite-blob", "--blobHost=127.0.0.1", f"--blobPort={port}", "--silent"),
        *("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"),
    ]
    return running(command, port, folder, {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"})


def mlflow_server(folder):
    """A tracking server with a registry. `mlflow-server` is the `mlflow` of a full installation."""
    require("mlflow-server")
    (port,) = free_ports(1)
    command = [
        *("mlflow-server", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"),
        f"--backend-store-uri=sqlite:///{folder}/mlflow.db",
        f"--artifacts-destination={folder}/artifacts",
    ]
    env = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    return running(command, port, folder, env | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})


@contextmanager
def serving(handler):
    """Serve HTTP on loopback from this process, and give the server's address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # clients that hang up are part of the tests
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Proxy:
    """Passes requests on to a server on loopback, records them, and fails those it is told to.

    The faults are "reset before" and "reset after" the server has seen the request, "reset midway"
    through the answer, "hang", and an HTTP status to answer with.
    """

    url = ""

    def __init__(self):
        self.requests = []
        """The method and path of each request so far."""
        self.ignores_if_none_match = False
        """Report success for a conditional write that the server has refused."""
        self.delay_s = 0
        """How long each request takes to arrive, as over a slow link."""
        self.rewrite = lambda content: content
        """Changes the body of each answer, without changing its length."""
        self._faults = []

    def fail(self, method, fault, containing="", times=1):
        """Spoil the next requests with this method whose path contains `containing`."""
        self._faults += [(method, containing, fault)] * times

    @property
    def pending_faults(self):
        return len(self._faults)

    def fault_for(self, method, path):
        self.requests.append((method, path))
        for at, (wanted, containing, _) in enumerate(self._faults):
            if wanted == method and containing in path:
                return self._faults.pop(at)[2]
        return None


@contextmanager
def proxy_to(port):
    proxy, closing = Proxy(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            fault = proxy.fault_for(self.command, self.path)
            time.sleep(proxy.delay_s)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if fault == "hang":
                closing.wait()
            if fault in ("hang", "reset before"):
                return self.reset()
            if isinstance(fault, int):
                return self.send_error(fault)
            server = HTTPConnection("127.0.0.1", port)
            server.request(self.command, self.path, body or None, dict(self.headers))
            answer = server.getresponse()
            content = proxy.rewrite(answer.read())
            server.close()
            if fault == "reset after":
                return self.reset()
            if answer.status == 412 and proxy.ignores_if_none_match:
                self.send_response_only(200)
                self.send_header("ETag", '"0"')
            else:
                self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            if answer.getheader("Content-Length") is None:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if fault == "reset midway":
                self.wfile.write(content[: len(content) // 2])
                time.sleep(0.05)  # or the reset would discard what was sent
                return self.reset()
            self.wfile.write(content)

        def reset(self):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
            self.close_connection = True

        def log_message(self, *_):
            pass

        do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = relay

    with serving(Handler) as proxy.url:
        try:
            yield proxy
        finally:
            closing.set()
