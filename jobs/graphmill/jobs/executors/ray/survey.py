"""Before the first task, ask each node of a cluster whether it has the versions that we have."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ray

from graphmill.engine.errors import ConfigError
from graphmill.jobs.executors.ray.remote_calls import Plugins, describe_node
from graphmill.jobs.planning.recipes import Recipes
from graphmill.jobs.planning.versions import differences
from graphmill.jobs.redaction import redact
from graphmill.jobs.wording import duration_text

NODE_LABEL = "ray.io/node-id"
_ANSWER_S = 120.0
_QUIET_S = 15.0


def unfit_nodes(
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
    while asked and (waited_s := time.monotonic() - started) < _ANSWER_S and not stop.is_set():
        if waited_s > _QUIET_S and not has_told:
            note(f"waiting up to {duration_text(_ANSWER_S)} for {len(asked)} node(s) to answer")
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
