"""The fork server: a single-threaded process that imports the engine once and forks children.

For each child the worker sends two connections. On one, the child answers calls until the worker
closes it. On the other, the server reports the child's process id and later its exit status.
`children.py` is the worker's side.
"""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import partial
from importlib import import_module
from itertools import count
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import psutil

from graphmill.engine.passes.registry import Registry, load_plugins
from graphmill.engine.progress import on_progress
from graphmill.engine.runtime.caches import sharing_measurements
from graphmill.engine.runtime.child import Child, kill_tree
from graphmill.engine.runtime.isolation import without_isolation
from graphmill.jobs.worker.calls import CALLS, warm_up, went_wrong
from graphmill.jobs.worker.children import PROGRESS_FILE, Answer, CacheCall, private_bytes

_PR_SET_PDEATHSIG = 1
_FORK_SAFE = ("graphmill.", "numpy.", "onnx.", "onnx_ir.", "onnxruntime.", "ortools.")
_MOST_GROWTH_BYTES = 64 << 20


def main(worker: Connection) -> None:
    children: dict[Child, Connection] = {}
    try:
        with suppress(EOFError, ConnectionError):  # the worker is gone
            gc.disable()  # imports make many objects and little garbage
            registry = load_plugins(files=worker.recv())
            warm_up(registry)
            gc.enable()
            while True:
                # A child's own forks can keep its connection open, hence the timeout.
                if worker in wait([worker, *(child.connection for child in children)], timeout=1):
                    _fork(worker, registry, children)
                _report_exits(children)
    finally:
        for child in children:
            kill_tree(child.pid)
            child.kill()
    os._exit(0)  # unloading the libraries would only cost time


def _fork(worker: Connection, registry: Registry, children: dict[Child, Connection]) -> None:
    for module in worker.recv():
        with suppress(ImportError):
            import_module(module)
    gc.freeze()  # or each child's collector would copy the pages that it walks
    with Connection(recv_handle(worker)) as calls:
        status = Connection(recv_handle(worker))
        for connection in (calls, status):
            os.set_inheritable(connection.fileno(), False)
        not_its_own = [worker, status, *children.values(), *(c.connection for c in children)]
        child = Child(lambda _: _serve(calls, registry, not_its_own))
    children[child] = status
    with suppress(ConnectionError):
        status.send(child.pid)


def _report_exits(children: dict[Child, Connection]) -> None:
    for child in [child for child in children if child.status() is not None]:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)  # whatever the child started
        with children.pop(child) as status, suppress(ConnectionError):
            status.send(child.status())
        child.connection.close()


def _serve(calls: Connection, registry: Registry, not_its_own: Iterable[Connection]) -> None:
    """In a child: answer calls, and say after each whether this process is fit for another."""
    for connection in not_its_own:
        connection.close()
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with suppress(OSError):  # when memory runs out, the kernel should pick us, not Ray
            Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    process, modules = psutil.Process(), set(sys.modules)
    fresh_state, fresh_bytes = _process_state(process), private_bytes(process)
    for served in count():
        try:
            request, log = calls.recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        _log_to(log)
        # The worker repeats a call that crashes a used child, so verification needs no fork here.
        isolation = without_isolation() if served else nullcontext()
        progress = on_progress(partial(_write_progress, log.with_name(PROGRESS_FILE)))
        with isolation, progress, sharing_measurements(_WorkersCache(calls)):
            reply = CALLS[request["call"]](request, registry)
        gc.collect()
        grew = private_bytes(process) - fresh_bytes > _MOST_GROWTH_BYTES
        is_clean = not grew and _process_state(process) == fresh_state
        imported = [name for name in sys.modules.keys() - modules if name.startswith(_FORK_SAFE)]
        modules = set(sys.modules)
        calls.send(Answer(reply, went_wrong(request["call"], reply), is_clean, sorted(imported)))


class _WorkersCache:
    """The job's cache of measurements, which the worker reads and writes for this child."""

    def __init__(self, worker: Connection) -> None:
        self._worker = worker

    def read(self, name: str) -> bytes:
        return bytes(self._ask("read", name))

    def write(self, name: str, content: bytes) -> None:
        self._ask("write", name, content)

    def delete(self, name: str) -> None:
        self._ask("delete", name)

    def _ask(self, method: str, *arguments: Any) -> Any:
        self._worker.send(CacheCall(method, arguments))
        if isinstance(reply := self._worker.recv(), OSError):
            raise reply
        return reply


def _write_progress(path: Path, text: str) -> None:
    with suppress(OSError):  # a full disk is for the build to report
        path.write_text(text, "utf-8", "replace")


def _log_to(path: Path) -> None:
    sys.stdout.flush()
    with path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _process_state(process: psutil.Process) -> tuple[object, ...]:
    """What a plugin or a library could leave changed for the next model, apart from memory."""
    try:
        os.waitpid(-1, os.WNOHANG)
        has_children = True
    except ChildProcessError:
        has_children = False
    keeps_denormals = sys.float_info.min / 2 > 0  # code built with -ffast-math turns them off
    held = (has_children, process.num_threads(), process.num_fds())
    return (*held, keeps_denormals, process.cwd(), dict(os.environ))
