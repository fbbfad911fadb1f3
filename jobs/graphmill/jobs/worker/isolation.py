"""Call the engine in a child process, so that a crash, a hang or a leak costs only one model."""

import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from graphmill.engine.result import Cause
from graphmill.engine.runtime.caches import Cache
from graphmill.jobs.redaction import redact
from graphmill.jobs.scratch import used_bytes
from graphmill.jobs.spec.job import Limits
from graphmill.jobs.state.queue import Failure
from graphmill.jobs.wording import size_text
from graphmill.jobs.worker.children import (
    PROGRESS_FILE,
    Answer,
    CacheCall,
    ForkedChild,
    ForkServer,
    private_bytes,
)

_CHECK_S = 0.1
_START_S = 600.0
_LOG_TAIL_BYTES = 16_000
_REUSING_CALLS = frozenset({"optimize", "interfaces"})


class AttemptFailed(Exception):
    """An attempt ended without a result."""

    def __init__(self, cause: str, error: str) -> None:
        super().__init__(error)
        self.failure = Failure(cause=cause, error=redact(error))


def read_progress(scratch: Path) -> str:
    """What the child that works in this folder has reported last."""
    with suppress(OSError):
        return (scratch / PROGRESS_FILE).read_text("utf-8", "replace")
    return ""


def check_scratch(size_bytes: int, limits: Limits) -> None:
    if limits.scratch and size_bytes > limits.scratch:
        limit = size_text(limits.scratch)
        raise AttemptFailed(
            Cause.SCRATCH, f"needs more than its {limit} of disk; raise limits.scratch"
        )


class Isolator:
    """Makes one model's calls in children of `server`.

    With `reuse`, a call may run in a child that has served other models. If anything goes wrong
    there, the call is repeated in a new child, so no model is blamed for what another left behind.
    """

    def __init__(self, server: ForkServer, reuse: bool = False, cache: Cache | None = None) -> None:
        self._server, self._reuse, self._cache = server, reuse, cache

    def call(
        self, request: dict[str, Any], limits: Limits, scratch: Path, check: Callable[[], None]
    ) -> Any:
        """Return the child's reply, or raise AttemptFailed. `check` may raise to end the call."""
        reuse = self._reuse and request["call"] in _REUSING_CALLS
        call = _Call(self._server, request, limits, scratch, check, reuse, self._cache)
        if (child := self._server.take(reuse)).is_used:
            with suppress(AttemptFailed):
                if not (answer := call.make_in(child)).went_wrong:
                    return answer.reply
            child = self._server.take(reuse=False)
        return call.make_in(child).reply


class _Call:
    """One request, and the limits to enforce while a child works on it."""

    def __init__(
        self,
        server: ForkServer,
        request: dict[str, Any],
        limits: Limits,
        scratch: Path,
        check: Callable[[], None],
        reuse: bool,
        cache: Cache | None,
    ) -> None:
        self._server, self._request, self._limits, self._cache = server, request, limits, cache
        self._scratch, self._log, self._check, self._reuse = scratch, scratch / "log", check, reuse

    def make_in(self, child: ForkedChild) -> Answer:
        try:
            self._log.write_bytes(b"")
            answer = self._converse(child)
        except BaseException:
            child.kill()
            raise
        self._server.give_back(child, answer, self._reuse)
        self._check_disk()
        return answer

    def _converse(self, child: ForkedChild) -> Answer:
        try:
            if child.pid is None:
                child.pid = self._receive(child.status, _check_start)
            child.calls.send((self._request, self._log))
            answer: Answer = self._receive(child.calls, lambda s: self._enforce(child, s))
        except (EOFError, ConnectionError):
            if (status := child.exit_status()) is None:
                last_words = _where(self._server.last_output())
                raise AttemptFailed(
                    Cause.WORKER_LOST, f"the fork server died{last_words}"
                ) from None
            raise AttemptFailed(Cause.CRASH, _ending(status) + _where(_tail(self._log))) from None
        return answer

    def _receive(self, connection: Connection, enforce: Callable[[float], None]) -> Any:
        started = time.monotonic()
        while True:
            if connection.poll(_CHECK_S):
                if not isinstance(message := connection.recv(), CacheCall):
                    return message
                asked = time.monotonic()
                connection.send(self._use_cache(message))
                started += time.monotonic() - asked  # a slow store is not the model's fault
            self._check()
            enforce(time.monotonic() - started)

    def _use_cache(self, call: CacheCall) -> Any:
        """The call's result, or an OSError for the child to raise. It then measures for itself."""
        try:
            return getattr(self._cache, call.method)(*call.arguments) if self._cache else OSError()
        except Exception as error:  # a plugin's store may raise anything
            if not isinstance(error, FileNotFoundError):
                self._cache = None  # each further request could take minutes of retries
            return OSError()

    def _enforce(self, child: ForkedChild, elapsed_s: float) -> None:
        assert child.pid
        limits = self._limits
        if elapsed_s > limits.time:
            with suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGUSR1)  # faulthandler then logs its stack
            time.sleep(_CHECK_S)
            running = f"still running after {limits.time:g} s{_where(_tail(self._log))}"
            raise AttemptFailed(Cause.TIMEOUT, f"{running}; raise limits.time")
        if limits.memory and _uses_more(child.pid, limits.memory):
            limit = size_text(limits.memory)
            raise AttemptFailed(
                Cause.MEMORY, f"used more than its {limit} of memory; raise limits.memory"
            )
        self._check_disk()

    def _check_disk(self) -> None:
        if self._limits.scratch:
            check_scratch(used_bytes(self._scratch), self._limits)


def _check_start(elapsed_s: float) -> None:
    if elapsed_s > _START_S:
        raise AttemptFailed(Cause.WORKER_LOST, f"the engine did not start in {_START_S:g} s")


def _uses_more(pid: int, limit_bytes: int) -> bool:
    """Whether a process and its descendants hold more than this, not counting mapped files."""
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(pid)
        family = [child, *child.children(recursive=True)]
        if sum(map(private_bytes, family)) <= limit_bytes:
            return False
        # That sum counts twice what a fork shares with its parent. The exact one is slower.
        return len(family) == 1 or sum(map(_proportional_bytes, family)) > limit_bytes
    return False


def _proportional_bytes(process: psutil.Process) -> int:
    """Anonymous memory, with each page divided among the processes that share it."""
    rollup = Path(f"/proc/{process.pid}/smaps_rollup")
    with suppress(OSError):  # a process that has ended, or a kernel without this file
        if found := re.search(r"Pss_Anon: +(\d+) kB", rollup.read_text()):
            return int(found[1]) << 10
    return private_bytes(process)


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps because memory ran out" if -status == signal.SIGKILL else ""
    return f"died of signal {-status} ({signal.strsignal(-status)}){hint}"


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")


def _where(output: str) -> str:
    """The innermost frames that faulthandler logged, or else the last line printed."""
    if frames := re.findall(r'File "(.*)", line (\d+) in (\S+)', output):
        places = [f"{function} ({Path(file).name}:{line})" for file, line, function in frames[:3]]
        return f" in {', from '.join(places)}"
    last_line = redact(output).strip().rpartition("\n")[2][:300]
    return f": {last_line}" if last_line else ""
