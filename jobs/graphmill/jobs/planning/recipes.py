"""Turning a job's terms into recipes: checked against the plugins, and summed up in a digest."""

import hashlib
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.engine.option_types import file_options
from graphmill.engine.passes.chain import plan_chain
from graphmill.engine.passes.registry import Registry, load_plugins
from graphmill.engine.runtime.target import BUILT_IN_TARGETS, Target
from graphmill.engine.settings import Options, parse_options
from graphmill.jobs.mirror.content import content_digest
from graphmill.jobs.planning.task import Attachment, Recipe
from graphmill.jobs.planning.versions import plugins_used, versions_needed, versions_of
from graphmill.jobs.spec.job import Job, Terms, folder_of
from graphmill.jobs.spec.patterns import Patterns
from graphmill.jobs.spec.plugin_files import local_copies
from graphmill.jobs.state.stored import digest_of
from graphmill.jobs.stores import normalize, open_source

_MOST_SENT_BYTES = 4 << 20


class Recipes:
    """One recipe for each variant and set of overrides that matches some model."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.plugin_files = local_copies(job.plugins)
        self.registry = load_plugins(files=self.plugin_files)
        self.plugin_faults = self.registry.faults
        self.versions = versions_of(self.registry)
        self.needed: set[str] = set()
        """Those of `versions` on which some recipe depends."""
        self._patterns = [Patterns(override.match) for override in job.overrides]
        self._made: dict[tuple[str, str | None, tuple[int, ...]], Recipe] = {}
        self._attached: dict[str, tuple[Attachment, str]] = {}

    def for_model(self, name: str, variant: str = "", runtime: str | None = None) -> Recipe:
        """`runtime` is the version of onnxruntime that serves the model, if its files name one."""
        overrides = self._job.overrides
        matched = tuple(
            at
            for at, patterns in enumerate(self._patterns)
            if patterns.match(name) and variant in (overrides[at].variants or [variant])
        )
        if (key := (variant, runtime, matched)) not in self._made:
            layers: list[Terms] = [self._job.variants[variant]] if variant else []
            layers += [overrides[at] for at in matched]
            terms = self._job.terms(tuple(layers))
            target = terms.target or Target.of(terms).name
            if runtime and target in BUILT_IN_TARGETS:  # so not if the job gives a version
                terms = terms.model_copy(update={"target": f"{target}=={runtime}"})
            self._made[key] = self._make(terms)
        return self._made[key]

    def unused_overrides(self) -> list[str]:
        used = {at for *_, matched in self._made for at in matched}
        return [", ".join(o.match) for at, o in enumerate(self._job.overrides) if at not in used]

    def _make(self, terms: Terms) -> Recipe:
        needed = versions_needed(self.registry, terms.settings())
        self.needed |= needed.keys()
        files = self._option_files(terms)
        named = [path for given in files.values() for path in _listed(given)]
        paths = (*terms.verify.inputs, *terms.verify.libraries, *named)
        for path in paths:
            if path not in self._attached:
                self._attached[path] = _attach(path)
        marks, count = [self._attached[path][1] for path in paths], len(terms.verify.inputs)
        stages = plan_chain(terms.settings(), self.registry)
        aside = {"measure", "remember"}
        asked = terms.settings().model_dump(mode="json", exclude=aside, exclude_defaults=True)
        asked["verify"] = {k: v for k, v in asked.get("verify", {}).items() if k != "inputs"}
        return Recipe(
            terms,
            cache_key(terms, self.registry, marks[count:]),
            digest_of(terms.limits.model_dump(mode="json"), terms.on_failure),
            {path: self._attached[path][0] for path in paths}
            | {path: _with_content(self._attached[path][0]) for path in named},
            needed,
            files,
            settings=digest_of(asked),
            inputs=digest_of(marks[:count]) if count else "",
            is_lossy=any(step.phase == "lossy" for stage in stages for step, _ in stage.steps),
        )

    def _option_files(self, terms: Terms) -> dict[tuple[str, str], str | list[str]]:
        """The locations that the `File` options of the passes and gates in use name."""
        stages = plan_chain(terms.settings(), self.registry)
        kinds = {step.name: step.options for stage in stages for step, _ in stage.steps}
        kinds |= {name: self.registry.gates[name].options for name in terms.gates}
        locate = partial(normalize, base=folder_of(self._job))
        return {
            (owner, name): locate(given) if isinstance(given, str) else [*map(locate, given)]
            for owner, kind in kinds.items()
            for name in file_options(kind)
            if (given := terms.options.get(owner, {}).get(name))
        }


def _listed(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given


def _with_content(attachment: Attachment) -> Attachment:
    """Let small local files travel with the task, since a worker may not see this disk."""
    files = {name: Path(attachment.root, name) for name in attachment.files}
    if "://" in attachment.root or sum(f.stat().st_size for f in files.values()) > _MOST_SENT_BYTES:
        return attachment
    return replace(attachment, content={name: file.read_bytes() for name, file in files.items()})


def _attach(path: str) -> tuple[Attachment, str]:
    root, _, name = normalize(path).rpartition("/")
    store = open_source(root or "/")
    files = {name: entry} if (entry := store.stat(name)) else store.list(name)
    if not files:
        raise ConfigError(f"{path}: not found")
    names = tuple(sorted(files))
    marks = [
        files[n].stamp if "://" in root else content_digest([Path(store.locate(n))]) for n in names
    ]
    return Attachment(store.location, name, names), digest_of(marks)


def cache_key(terms: Terms, registry: Registry, attached: list[str]) -> str:
    """Cover all that can change a result, except its samples, and nothing else.

    `attached` has the digests of the files that the terms name, whose paths do not matter.
    """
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
    unused = {"chain", "options", "skip", "target", "remember"}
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
