"""Run tasks on the Ray that this process is connected to.

Before the first task, each node of a cluster is asked whether it has the versions that we have.
"""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from graphmill.engine.errors import ConfigError
from graphmill.engine.passes.discovery import contents_digest
from graphmill.engine.result import Cause
from graphmill.jobs.executors.base import Autoscaler, Needs, Node, Outcome, failure_of
from graphmill.jobs.executors.ray.internals import HEAD_RESOURCE, autoscaler_state
from graphmill.jobs.executors.ray.remote_calls import Plugins, describe_node, do_assignment
from graphmill.jobs.executors.ray.session import is_private
from graphmill.jobs.planning.recipes import Recipes
from graphmill.jobs.planning.versions import differences
from graphmill.jobs.redaction import redact
from graphmill.jobs.spec.plugin_files import pack
from graphmill.jobs.state.queue import Failure
from graphmill.jobs.wording import duration_text
from graphmill.jobs.worker.entry import Assignment

_ASK_EVERY_S = 3.0
_ANSWER_S = 10.0
NODE_LABEL = "ray.io/node-id"
_SURVEY_S = 120.0
_QUIET_S = 15.0


class RayExecutor:
    """One Ray task for each assignment."""

    def __init__(self, plugin_files: Sequence[Path]) -> None:
        contents = pack(plugin_files)
        self._plugins = Plugins(contents_digest(contents), ray.put(contents)) if contents else None
        self._nodes: list[Node] = []
        self._lost_nodes = 0
        self._avoided: list[str] = []
        self._functions: dict[str, Any] = {}
        self._refs: dict[str, Any] = {}
        self._autoscaler: Autoscaler = "launching"  # wait for nodes until the head has answered
        self._question: Any = None
        self._asked_at = 0.0

    def check_nodes(
        self, recipes: Recipes, note: Callable[[str], None], stop: threading.Event
    ) -> None:
        """Avoid the nodes whose versions differ from ours. Raises ConfigError if all do."""
        if not is_private():
            self._avoided = _unfit_nodes(recipes, self._plugins, note, stop)
        nodes = self.nodes()
        note(f"Ray has {sum(node.cpus for node in nodes):g} CPUs on {len(nodes)} node(s)")

    def nodes(self) -> list[Node]:
        if not (self._nodes and is_private()):  # a private Ray never changes
            before = {node.id for node in self._nodes}
            self._nodes = [
                Node(about["NodeID"], has["CPU"], has.get("memory", 0), has, about["Labels"])
                for about in ray.nodes()  # type: ignore[no-untyped-call]
                if about["Alive"] and (has := about["Resources"]).get("CPU", 0) >= 1
                if about["NodeID"] not in self._avoided
            ]
            self._lost_nodes += len(before - {node.id for node in self._nodes})
        return self._nodes

    def autoscaler(self) -> Autoscaler:
        """Asks the head at most every few seconds, and waits only for its first answer."""
        if is_private():
            return "none"
        is_first = not self._asked_at
        if self._question is None and time.monotonic() - self._asked_at >= _ASK_EVERY_S:
            on_head = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})
            self._question, self._asked_at = on_head(autoscaler_state).remote(), time.monotonic()
        if self._question and ray.wait([self._question], timeout=_ANSWER_S if is_first else 0)[0]:
            question, self._question = self._question, None
            with suppress(ray.exceptions.RayError):
                self._autoscaler = ray.get(question)
        return self._autoscaler

    def submit(self, assignment: Assignment, needs: Needs, at_once: bool = False) -> None:
        options = self._options(needs, at_once)
        if (key := repr(options)) not in self._functions:
            self._functions[key] = ray.remote(**options)(do_assignment)
        self._refs[assignment.task.name] = self._functions[key].remote(assignment, self._plugins)

    def collect(self, timeout_s: float) -> list[tuple[str, Outcome]]:
        if not self._refs:
            time.sleep(timeout_s)
            return []
        names = {ref: name for name, ref in self._refs.items()}
        ended = [names[ref] for ref in ray.wait([*names], timeout=timeout_s)[0]]
        return [(name, _outcome(self._refs.pop(name))) for name in ended]

    def cancel(self, name: str) -> None:
        ref = self._refs.pop(name)
        with suppress(Exception):  # without its cluster, Ray Client raises a bare Exception
            ray.cancel(ref, force=True)

    def _options(self, needs: Needs, at_once: bool) -> dict[str, Any]:
        resources, labels = dict(needs.resources), dict(needs.labels)
        if at_once:  # a task without CPUs could otherwise land on the head
            labels[NODE_LABEL] = f"in({','.join(n.id for n in self._nodes if n.fits(needs))})"
        elif self._avoided:
            labels.setdefault(NODE_LABEL, f"!in({','.join(self._avoided)})")
        return {
            "num_cpus": 0 if at_once else needs.cpus,
            "num_gpus": resources.pop("GPU", 0),
            # Ray queues tasks with equal options behind one request for a worker, which a frozen
            # node never answers, even once it counts as dead. One byte less makes a new queue.
            "memory": abs(needs.memory_bytes - self._lost_nodes),
            "resources": resources,
            "label_selector": labels,
            "max_retries": 0,  # Ray's own retries would escape our count of attempts
        }


def _outcome(ref: Any) -> Outcome:
    try:
        outcome: Outcome = ray.get(ref)
    except ray.exceptions.TaskUnschedulableError as error:
        return Failure(cause=Cause.TOO_LARGE, error=str(error))
    except ray.exceptions.RayError as error:
        return failure_of(getattr(error, "cause", None) or error)
    return outcome


def _unfit_nodes(
    recipes: Recipes, plugins: Plugins | None, note: Callable[[str], None], stop: threading.Event
) -> list[str]:
    """Report each node that differs from the driver, and return the ids of those that cannot work.

    Raises ConfigError if no node is left. A node that joins later checks itself at each model.
    """
    nodes = {
        node["NodeID"]: f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"] and node["Resources"].get("CPU")
    }
    unfit = {}
    for node, answer in _ask(nodes, plugins, note, stop).items():
        report, matters = _compare(answer, recipes)
        if report:
            note(f"node {nodes[node]} {'gets no work' if matters else 'differs'}: {report}")
        if matters:
            unfit[node] = report
    if nodes and len(unfit) == len(nodes):
        raise ConfigError(
            f"no node of the cluster can run this job: {next(iter(unfit.values()))}; install "
            "the same versions everywhere, or name the plugin's wheel under `plugins:`"
        )
    return [*unfit]


def _ask(
    nodes: Iterable[str],
    plugins: Plugins | None,
    note: Callable[[str], None],
    stop: threading.Event,
) -> dict[str, Any]:
    """Each node's description or error. Nodes that die or stay silent are left out."""
    task = ray.remote(num_cpus=0, max_retries=0)(describe_node)
    asked = {task.options(label_selector={NODE_LABEL: n}).remote(plugins): n for n in nodes}
    answers, started, has_told = {}, time.monotonic(), False
    while asked and (waited_s := time.monotonic() - started) < _SURVEY_S and not stop.is_set():
        if waited_s > _QUIET_S and not has_told:
            note(f"waiting up to {duration_text(_SURVEY_S)} for {len(asked)} node(s) to answer")
            has_told = True
        for ref in ray.wait([*asked], timeout=0.2)[0]:
            node = asked.pop(ref)
            try:
                answers[node] = ray.get(ref)
            except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
                answers[node] = error
            except ray.exceptions.RayError:
                continue
    for ref in asked:
        ray.cancel(ref, force=True)
    return answers


def _compare(answer: Mapping[str, Any] | Exception, recipes: Recipes) -> tuple[str, bool]:
    """How a node differs from the driver, and whether that keeps it from working."""
    if isinstance(answer, Exception):
        last_line = redact(str(answer)).strip().rpartition("\n")[2][:300]
        return f"Graphmill does not start there: {last_line}", True
    ours, theirs = recipes.versions, answer["versions"]
    report = differences(ours, theirs, ours.keys() | theirs.keys())
    reasons = answer["faults"] if report else []
    return "; ".join([report, *reasons]), bool(differences(ours, theirs, recipes.needed))
