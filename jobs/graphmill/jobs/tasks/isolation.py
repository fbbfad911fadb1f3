"""Calling the engine in a child process, under limits, whatever a plugin does there."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from graphmill.engine.result import Cause
from graphmill.jobs.redaction import redact
from graphmill.jobs.scratch import used_bytes
from graphmill.jobs.spec.job import Limits
from graphmill.jobs.state.queue import Failure

_CHECK_S = 0.1
_START_S = 600.0
_LOG_TAIL_BYTES = 16_000


class Setback(Exception):
    """An attempt ended without a result."""

    def __init__(self, cause: str, error: str) -> None:
        super().__init__(error)
        self.failure = Failure(cause=cause, error=redact(error))


def check_scratch(size_bytes: int, limits: Limits) -> None:
    if limits.scratch and size_bytes > limits.scratch:
        limit = limits.scratch.human_readable()
        raise Setback(Cause.SCRATCH, f"needs more than its {limit} of disk; raise limits.scratch")


class Isolator:
    """Owns one fork server, started at the first call and again if it dies."""

    def __init__(self) -> None:
        self._server: subprocess.Popen[bytes] | None = None
        self._preload: list[str] = []

    def call(
        self, request: dict[str, Any], limits: Limits, scratch: Path, check: Callable[[], None]
    ) -> Any:
        """The child's reply, or a Setback. `check` is called often, and may raise to end it."""
        log = scratch / "log"
        log.write_bytes(b"")
        server = self._running_server(log)
        line = json.dumps({**request, "log": str(log), "preload": self._preload})
        answers: dict[str, Any] = {}
        started = time.monotonic()
        try:
            for answer in _converse(server, line):
                answers |= answer
                if "pid" in answer:
                    started = time.monotonic()
                elif not answer:
                    check()
                    _enforce(limits, answers.get("pid"), time.monotonic() - started, scratch)
        finally:
            if "exit" not in answers:
                self.close()
        self._preload = answers.get("preload", [])
        if "reply" not in answers:
            code: int = answers["exit"] if "exit" in answers else server.wait()
            cause = Cause.CRASH if "exit" in answers else Cause.WORKER_LOST  # child, or server
            raise Setback(cause, _ending(code) + _where(log))
        if limits.scratch:
            check_scratch(used_bytes(scratch), limits)
        return answers["reply"]

    def close(self) -> None:
        """End the server, and the child that it may have."""
        if self._server is None:
            return
        server, self._server = self._server, None
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(server.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        server.kill()
        with suppress(BrokenPipeError), server:  # closes its pipes, and waits
            pass

    def _running_server(self, log: Path) -> subprocess.Popen[bytes]:
        if self._server is None or self._server.poll() is not None:
            self.close()
            single = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
            with log.open("ab") as errors:
                self._server = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.forkserver", str(os.getpid())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env={**os.environ, **single},
                    start_new_session=True,  # it outlives a killed worker just long enough to tidy
                )
        return self._server


def _converse(server: subprocess.Popen[bytes], request: str) -> Iterator[dict[str, Any]]:
    """The server's answers up to the last, and an empty one for each short wait."""
    assert server.stdin and server.stdout
    with suppress(BrokenPipeError):
        server.stdin.write(f"{request}\n".encode())
        server.stdin.flush()
    unread = b""
    while True:
        if not select.select([server.stdout], [], [], _CHECK_S)[0]:
            if server.poll() is not None:
                return
            yield {}
            continue
        if not (chunk := os.read(server.stdout.fileno(), 1 << 20)):
            server.wait()
            return
        *lines, unread = (unread + chunk).split(b"\n")
        for line in filter(None, lines):
            try:
                answer = json.loads(line)
            except ValueError:  # cut short by the child's death, which the next line tells of
                continue
            yield answer
            if "exit" in answer:
                return


def _enforce(limits: Limits, pid: int | None, elapsed_s: float, scratch: Path) -> None:
    if pid is None:
        if elapsed_s > _START_S:
            raise Setback(Cause.WORKER_LOST, f"the engine did not start in {_START_S:g} s")
        return
    if elapsed_s > limits.time:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)  # has it log where it is
        time.sleep(_CHECK_S)
        where = _where(scratch / "log")
        raise Setback(
            Cause.TIMEOUT, f"still running after {limits.time:g} s{where}; raise limits.time"
        )
    if limits.memory and _resident_bytes(pid) > limits.memory:
        limit = limits.memory.human_readable()
        raise Setback(Cause.MEMORY, f"passed its {limit} of memory; raise limits.memory")
    if limits.scratch:
        check_scratch(used_bytes(scratch), limits)


def _resident_bytes(pid: int) -> int:
    """Mapped files do not count, since the kernel can drop their pages."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(pid)
        for process in (child, *child.children(recursive=True)):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
    return f"died of signal {-code} ({signal.strsignal(-code)}){hint}"


def _where(log: Path) -> str:
    """The innermost frames that faulthandler logged, or else the last line printed."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        text = file.read().decode(errors="replace")
    if frames := re.findall(r'File "(.*)", line (\d+) in (\S+)', text):
        places = [f"{function} ({Path(file).name}:{line})" for file, line, function in frames[:3]]
        return f" in {', from '.join(places)}"
    last_line = redact(text).strip().rpartition("\n")[2][:300]
    return f": {last_line}" if last_line else ""
