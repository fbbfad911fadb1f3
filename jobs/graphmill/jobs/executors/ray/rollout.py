"""Before the first task: send the job's plugins to the workers, and see which nodes can work."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray

from graphmill.engine.errors import ConfigError
from graphmill.jobs.executors.ray.session import has_joined
from graphmill.jobs.redaction import redact
from graphmill.jobs.spec.plugin_files import BUNDLE_VARIABLE, bundle
from graphmill.jobs.tasks.entry import describe
from graphmill.jobs.tasks.recipes import Recipes
from graphmill.jobs.tasks.versions import differences

_NODE = "ray.io/node-id"
_ANSWER_S = 120.0
_KEPT_S = 7 * 86400  # Ray counts no task's use of a package, and a node may join late in a run


@dataclass(frozen=True)
class Placement:
    """Where a run's tasks go, and what goes with them."""

    bundle: str = ""
    packages: tuple[str, ...] = ()
    avoided: tuple[str, ...] = ()
    """Nodes by id."""

    def options(self) -> dict[str, Any]:
        """For `ray.remote`."""
        options: dict[str, Any] = {}
        if self.bundle:
            variables = {BUNDLE_VARIABLE: self.bundle}
            options["runtime_env"] = {"py_modules": [*self.packages], "env_vars": variables}
        if self.avoided:
            options["label_selector"] = {_NODE: f"!in({','.join(self.avoided)})"}
        return options


def roll_out(recipes: Recipes, note: Callable[[str], None], stop: threading.Event) -> Placement:
    """Tell of each node that differs from the driver, and avoid those on which that matters.

    Raises ConfigError if no node is left. One that joins later checks for itself at each model.
    """
    placement = _upload(recipes.plugin_files) if recipes.plugin_files else Placement()
    if not has_joined():  # our own Ray runs what we run
        return placement
    nodes = {
        node["NodeID"]: f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"] and node["Resources"].get("CPU")
    }
    avoided = {}
    for node, answer in _ask(list(nodes), placement, stop).items():
        report, matters = _judge(answer, recipes)
        if report:
            note(f"node {nodes[node]} {'gets no work' if matters else 'differs'}: {report}")
        if matters:
            avoided[node] = report
    if nodes and len(avoided) == len(nodes):
        raise ConfigError(
            f"no node of the cluster can run this job: {next(iter(avoided.values()))}; install "
            "the same versions everywhere, or name the plugin's wheel under `plugins:`"
        )
    return replace(placement, avoided=tuple(avoided))


def _upload(files: Sequence[Path]) -> Placement:
    # Ray's public way to upload is `ray.init`, which the caller may have called already.
    from ray._private.runtime_env import packaging

    name, archive = bundle(files)
    uri = f"gcs://_ray_pkg_{name}.zip"
    packaging.pin_runtime_env_uri(uri, expiration_s=_KEPT_S)
    if not packaging.package_exists(uri):
        packaging.upload_package_to_gcs(uri, archive)
    inherited = ray.get_runtime_context().runtime_env.get("py_modules", [])  # ours would hide them
    return Placement(name, (*inherited, uri))


def _ask(nodes: Sequence[str], placement: Placement, stop: threading.Event) -> dict[str, Any]:
    """Each node's description or error. Nodes that die or stay silent are for the dispatcher."""
    task = ray.remote(num_cpus=0, max_retries=0, **placement.options())(describe)
    asked = {task.options(label_selector={_NODE: node}).remote(): node for node in nodes}
    answers, deadline = {}, time.monotonic() + _ANSWER_S
    while asked and time.monotonic() < deadline and not stop.is_set():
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


def _judge(answer: Mapping[str, Any] | Exception, recipes: Recipes) -> tuple[str, bool]:
    """How a node differs, and whether that keeps it from working."""
    if isinstance(answer, Exception):
        last_line = redact(str(answer)).strip().rpartition("\n")[2][:300]
        return f"Graphmill does not start there: {last_line}", True
    ours, theirs = recipes.versions, answer["versions"]
    report = differences(ours, theirs, ours.keys() | theirs.keys())
    reasons = answer["faults"] if report else []
    return "; ".join([report, *reasons]), bool(differences(ours, theirs, recipes.needed))
