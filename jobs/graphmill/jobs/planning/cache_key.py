"""A model's cache key, which covers everything that can change its result and nothing else."""

import hashlib
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from graphmill.engine.option_types import file_options
from graphmill.engine.passes.chain import plan_chain
from graphmill.engine.passes.registry import Registry
from graphmill.engine.runtime.target import Target
from graphmill.engine.settings import Options, parse_options
from graphmill.jobs.planning.versions import plugins_used, versions_of
from graphmill.jobs.spec.job import Terms
from graphmill.jobs.state.stored import digest_of


def cache_key(terms: Terms, registry: Registry, attached: list[str]) -> str:
    """`attached` has the digests of the files that the terms name, whose paths do not matter."""
    settings = terms.settings()

    def gate_options(name: str) -> Options:
        return parse_options(registry.gates[name].options, settings.options.get(name, {}), name)

    stages = plan_chain(settings, registry)
    passes = {step.name: step for stage in stages for step, _ in stage.steps}
    chain = [
        (stage.max_rounds, [(step.name, _without_paths(values)) for step, values in stage.steps])
        for stage in stages
    ]
    is_lossy = any(step.phase == "lossy" for step in passes.values())
    is_timed = settings.goal != "exact"
    unused = {"chain", "options", "skip", "target"}
    unused |= set() if is_lossy or is_timed or settings.gates else {"max_loss"}
    unused |= set() if is_timed else {"threads"}
    plain = settings.model_dump(mode="json", exclude=unused)
    plain["verify"] |= {"inputs": None, "libraries": None}
    plain |= {
        "chain": chain,
        "gates": [(name, _without_paths(gate_options(name))) for name in settings.gates],
        "target": Target.of(settings, registry).fingerprint,
        "skip": sorted({*settings.skip} & {r.name for p in passes.values() for r in p.rules}),
        "timed on": (terms.resources, terms.labels) if is_timed else None,
    }
    plugins = plugins_used(registry, settings)
    versions = {
        name: version
        for name, version in versions_of(registry).items()
        if not name.startswith("plugin ") or name.removeprefix("plugin ") in plugins
    }
    if not any(step.phase == "plan" for step in passes.values()):  # only plans need the solver
        del versions["ortools"]
    code = [_code_digest("graphmill.engine"), _code_digest("graphmill.plugins")]
    return digest_of(plain, versions, code, attached)


def _without_paths(options: Options) -> dict[str, Any]:
    """Of an option that names files, only their number is left."""
    values = options.model_dump(mode="json")
    paths = {name: values[name] for name in file_options(type(options))}
    return values | {name: len(v) if isinstance(v, list) else bool(v) for name, v in paths.items()}


@cache
def _code_digest(package: str) -> str:
    """A build from source can change what Graphmill does and keep its version number."""
    digest = hashlib.sha256()
    for folder in map(Path, import_module(package).__path__):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
