"""Run tasks on this machine without Ray. Each has a thread here, and a child for its model."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphmill.jobs.executors import machine
from graphmill.jobs.executors.base import Autoscaler, Needs, Node, Outcome, failure_of
from graphmill.jobs.worker.children import ForkServer
from graphmill.jobs.worker.entry import Assignment, work

_END_S = 2.0


@dataclass(eq=False)
class _Submitted:
    assignment: Assignment
    needs: Needs
    cancelled: threading.Event = field(default_factory=threading.Event)


class LocalExecutor:
    """Starts tasks in the order given, while their CPUs and memory fit the machine."""

    def __init__(self, plugin_files: Sequence[Path] = (), cpus: int | None = None) -> None:
        self._node = Node("local", cpus or machine.cpus(), machine.memory_bytes())
        self._server = ForkServer(plugin_files)
        self._changed = threading.Condition()
        self._waiting: list[_Submitted] = []
        self._running: list[_Submitted] = []
        self._ended: dict[str, Outcome] = {}

    def nodes(self) -> list[Node]:
        return [self._node]

    def autoscaler(self) -> Autoscaler:
        return "none"

    def submit(self, assignment: Assignment, needs: Needs, at_once: bool = False) -> None:
        with self._changed:  # `at_once` changes nothing, since no other run uses these workers
            self._waiting.append(_Submitted(assignment, needs))
            self._start_what_fits()

    def collect(self, timeout_s: float) -> list[tuple[str, Outcome]]:
        with self._changed:
            self._changed.wait_for(lambda: self._ended, timeout_s)
            ended, self._ended = self._ended, {}
        return [*ended.items()]

    def cancel(self, name: str) -> None:
        with self._changed:
            self._ended.pop(name, None)
            self._waiting = [one for one in self._waiting if one.assignment.task.name != name]
            for one in self._running:
                if one.assignment.task.name == name:
                    one.cancelled.set()

    def close(self) -> None:
        """End the children. A thread that is stuck in a transfer ends later, publishing nothing."""
        with self._changed:
            self._waiting.clear()
            for one in self._running:
                one.cancelled.set()
            self._changed.wait_for(lambda: not self._running, _END_S)
        self._server.close()

    def _start_what_fits(self) -> None:
        while self._waiting:
            together = [one.needs for one in (*self._running, self._waiting[0])]
            total = Needs(sum(n.cpus for n in together), sum(n.memory_bytes for n in together))
            if not self._node.fits(total):
                return
            self._running.append(one := self._waiting.pop(0))
            threading.Thread(target=self._run, args=(one,), daemon=True).start()

    def _run(self, one: _Submitted) -> None:
        outcome: Outcome
        try:
            outcome = work(one.assignment, self._server, one.cancelled)
        except BaseException as error:  # the task boundary: the dispatcher decides what follows
            outcome = failure_of(error)
        with self._changed:
            self._running.remove(one)
            if not one.cancelled.is_set():
                self._ended[one.assignment.task.name] = outcome
            self._start_what_fits()
            self._changed.notify_all()
