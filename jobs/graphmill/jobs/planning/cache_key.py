"""A model's cache key, which covers everything that can change its result and nothing else."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from graphmill.engine.passes.chain import plan_chain
from graphmill.engine.passes.registry import Registry
from graphmill.engine.runtime.target import Target
from graphmill.jobs.mirror.content import content_digest
from graphmill.jobs.planning.versions import plugins_used, versions_of
from graphmill.jobs.spec.job import Terms
from graphmill.jobs.state.stored import digest_of


def cache_key(terms: Terms, registry: Registry, attached: list[str]) -> str:
    """`attached` has the digests of inputs and libraries, whose paths do not matter."""
    settings = terms.settings()
    stages = plan_chain(settings, registry)
    passes = {step.name: step for stage in stages for step, _ in stage.steps}
    chain = [
        (
            stage.max_rounds,
            [(step.name, values.model_dump(mode="json")) for step, values in stage.steps],
        )
        for stage in stages
    ]
    is_lossy = any(step.phase == "lossy" for step in passes.values())
    is_timed = settings.goal != "exact"
    unused = {"chain", "options", "skip", "target"}
    unused |= set() if is_lossy or is_timed or settings.gates else {"max_loss"}
    unused |= set() if settings.goal == "latency" else {"threads"}
    plain = settings.model_dump(mode="json", exclude=unused)
    plain["verify"] |= {"inputs": None, "libraries": None}
    plain |= {
        "chain": chain,
        "gates": [(name, settings.options.get(name)) for name in settings.gates],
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
    options = [values for _, steps in (*chain, (1, plain["gates"])) for _, values in steps]
    return digest_of(plain, versions, code, attached, [*_named_files(options)])


@cache
def _code_digest(package: str) -> str:
    """A build from source can change what Graphmill does and keep its version number."""
    digest = hashlib.sha256()
    for folder in map(Path, import_module(package).__path__):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _named_files(value: Any) -> Iterator[str]:
    """Yield a digest of each local file that these options name, or whose folder they name."""
    if isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _named_files(inner)
    elif isinstance(value, str):
        with suppress(OSError, ValueError, RuntimeError):  # most text is no path
            path = Path(value).expanduser()
            # A plain word is not taken for a folder: a value such as `models` may be anything.
            files = sorted(path.iterdir()) if "/" in value[1:] and path.is_dir() else [path]
            yield from (content_digest([file]) for file in files if file.is_file())
