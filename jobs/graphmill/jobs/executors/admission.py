"""Decide whether a task fits a node now, may fit one that is yet to join, or must be refused."""

import time
from collections.abc import Callable

from graphmill.engine.result import Cause
from graphmill.jobs.executors.base import Executor, Needs, Node
from graphmill.jobs.state.queue import Failure
from graphmill.jobs.wording import duration_text

_UNANSWERED_S = 30.0
"""If an autoscaler launches nothing for a task in this time, it has no node type that fits."""


class Admission:
    """Follows an executor's nodes, and limits the wait for one that is large enough."""

    def __init__(self, executor: Executor, max_wait_s: float, note: Callable[[str], None]) -> None:
        self._executor, self._max_wait_s, self._note = executor, max_wait_s, note
        self._nodes: dict[str, Node] = {}
        self._ever_seen: dict[str, Node] = {}
        self._fitting: dict[Needs, bool] = {}
        self._wanted_since: dict[Needs, float] = {}
        self._ruled_out: set[Needs] = set()
        self._launching_at = 0.0
        self.refresh()

    @property
    def cpus(self) -> int:
        return int(sum(node.cpus for node in self._nodes.values()))

    def refresh(self) -> bool:
        """Ask the executor for its nodes, and return whether they have changed."""
        nodes = {node.id: node for node in self._executor.nodes()}
        if nodes.keys() == self._nodes.keys():
            return False
        self._nodes, self._fitting = nodes, {}
        self._ever_seen |= nodes
        self._wanted_since = {n: at for n, at in self._wanted_since.items() if not self.fits(n)}
        return True

    def fits(self, needs: Needs) -> bool:
        """Whether a present node could run such a task, once it is free."""
        if needs not in self._fitting:
            self._fitting[needs] = any(node.fits(needs) for node in self._nodes.values())
        return self._fitting[needs]

    def rule_out(self, needs: Needs) -> None:
        """Note that the cluster's autoscaler has no node type for such a task."""
        if needs != Needs():  # a cluster that cannot run anything is no model's fault
            self._ruled_out.add(needs)

    def refusal(self, needs: Needs) -> Failure | None:
        """Why such a task must fail, or None if it can run now or is worth waiting for.

        Raises TimeoutError after too long without any node. That is no model's fault, so the run
        ends and the models stay queued.
        """
        if self.fits(needs):
            return None
        autoscaler, now = self._executor.autoscaler(), time.monotonic()
        if autoscaler == "none" and self._nodes:
            return self._too_large(needs, "which no node has")
        limit = duration_text(self._max_wait_s)
        if needs not in self._wanted_since:
            self._wanted_since[needs] = now
            self._note(f"waiting up to {limit} (max_wait) for a node with {needs}")
        since = self._wanted_since[needs]
        if autoscaler != "idle":
            self._launching_at = now
        elif now - max(since, self._launching_at) >= _UNANSWERED_S:
            self.rule_out(needs)
        if needs in self._ruled_out:
            return self._too_large(needs, "which no node has and the autoscaler does not provide")
        if now - since < self._max_wait_s:
            return None
        fitted = [node.fits(needs) for node in self._ever_seen.values()]
        if self._nodes or (fitted and not any(fitted)):
            return self._too_large(needs, f"which no node has, and none joined in {limit}")
        raise TimeoutError(
            f"the cluster had no node with a whole CPU for {limit}; start a worker "
            "(with --num-cpus=1 if its container has less), or raise max_wait"
        )

    def _too_large(self, needs: Needs, why: str) -> Failure:
        nodes = self._ever_seen.values()
        largest = max(nodes, key=lambda node: node.memory_bytes, default=None)
        if largest:
            why += f" (the largest has {largest.memory_bytes / 2**30:.1f} GiB"
            why += f" and {largest.cpus:g} CPU)"
        asked = "resources or labels" if needs.resources or needs.labels else "threads"
        remedy = f"add such a node, or ask for less with limits.memory or {asked}"
        return Failure(cause=Cause.TOO_LARGE, error=f"needs {needs}, {why}; {remedy}")
