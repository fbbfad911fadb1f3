"""Turning a job's terms into recipes: checked against the plugins, and summed up in a digest."""

import hashlib
from importlib import metadata
from pathlib import Path

from graphmill.engine.errors import ConfigError
from graphmill.engine.passes.chain import plan_chain
from graphmill.engine.passes.registry import load_plugins
from graphmill.jobs.spec.job import Job, Terms
from graphmill.jobs.spec.patterns import Patterns
from graphmill.jobs.spec.plugin_files import local_copies
from graphmill.jobs.state.queue import digest_of
from graphmill.jobs.stores import normalize, open_source
from graphmill.jobs.tasks.task import Attachment, Recipe
from graphmill.jobs.tasks.versions import versions_needed, versions_of


class Recipes:
    """One recipe for each set of overrides that matches some model."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.plugin_files = local_copies(job.plugins)
        self._registry = load_plugins(files=self.plugin_files)
        self.plugin_faults = self._registry.faults
        self.versions = versions_of(self._registry)
        self.needed: set[str] = set()
        """Those of `versions` on which some recipe depends."""
        self._key_versions = [metadata.version("graphmill"), self._registry.versions]
        self._patterns = [Patterns(override.match) for override in job.overrides]
        self._made: dict[tuple[int, ...], Recipe] = {}
        self._attached: dict[str, tuple[Attachment, str]] = {}
        self.for_companions = Recipe(Terms(limits=job.limits), "copy", "", {})

    def for_model(self, name: str) -> Recipe:
        matched = tuple(at for at, patterns in enumerate(self._patterns) if patterns.match(name))
        if matched not in self._made:
            overrides = tuple(self._job.overrides[at] for at in matched)
            self._made[matched] = self._make(self._job.terms(overrides))
        return self._made[matched]

    def unused_overrides(self) -> list[str]:
        used = {at for matched in self._made for at in matched}
        return [", ".join(o.match) for at, o in enumerate(self._job.overrides) if at not in used]

    def _make(self, terms: Terms) -> Recipe:
        settings = terms.settings()
        stages = plan_chain(settings, self._registry)
        needed = versions_needed(self._registry, (p.name for s in stages for p, _ in s.steps))
        self.needed |= needed.keys()
        paths = (*terms.verify.inputs, *terms.verify.libraries)
        for path in paths:
            if path not in self._attached:
                self._attached[path] = _attach(path)
        # Attachments count by content, since their paths change with each `ray job submit`.
        plain = settings.model_dump(mode="json", exclude={"verify": {"inputs", "libraries"}})
        return Recipe(
            terms,
            digest_of(plain, self._key_versions, [self._attached[path][1] for path in paths]),
            digest_of(terms.limits.model_dump(mode="json"), terms.on_failure),
            {path: self._attached[path][0] for path in paths},
            needed,
        )


def _attach(path: str) -> tuple[Attachment, str]:
    root, _, name = normalize(path).rpartition("/")
    store = open_source(root or "/")
    files = {name: entry} if (entry := store.stat(name)) else store.list(name)
    if not files:
        raise ConfigError(f"{path}: not found")
    names = tuple(sorted(files))
    marks = [files[n].stamp if "://" in root else _hash(Path(store.locate(n))) for n in names]
    return Attachment(store.location, name, names), digest_of(marks)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
