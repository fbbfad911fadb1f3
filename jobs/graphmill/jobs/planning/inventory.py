"""What a job asks for: its models and companions, each with its place in an output."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from posixpath import basename, splitext

from graphmill.engine.errors import ConfigError
from graphmill.engine.pipeline.parts import ENCODER, find_pipelines
from graphmill.engine.result import Cause, Result
from graphmill.engine.settings import INTERFACE_EDITS
from graphmill.jobs.mirror import places
from graphmill.jobs.mirror.companions import Companion
from graphmill.jobs.mirror.configurations import configurations_of
from graphmill.jobs.mirror.ownership import another_jobs_error, is_another_jobs
from graphmill.jobs.mirror.prune import SourceSurvey, follow_moves
from graphmill.jobs.planning.destinations import Destination, destinations_of, stamps_in
from graphmill.jobs.planning.discover import Listing, SourceContents, split_location
from graphmill.jobs.planning.parts import group_parts
from graphmill.jobs.planning.pipelines import is_judged_whole, join_parts
from graphmill.jobs.planning.recipes import Recipes
from graphmill.jobs.planning.sample_search import SampleSearch
from graphmill.jobs.planning.task import Task
from graphmill.jobs.spec.job import Job, files_of, identities_of, identity_of
from graphmill.jobs.spec.patterns import Patterns
from graphmill.jobs.spec.plugin_files import local_copies
from graphmill.jobs.state.control import matches
from graphmill.jobs.state.history import Origin
from graphmill.jobs.state.queue import Queue, Record, output_of, state_location
from graphmill.jobs.state.stored import digest_of
from graphmill.jobs.stores import normalize, open_output, use_plugin_files


@dataclass(frozen=True)
class Scope:
    """What one run does with a job."""

    patterns: Sequence[str] = ()
    """Work only on the models that match."""
    limit: int | None = None
    force: bool = False
    adopt: bool = False
    prune: bool = False
    """Whether this run was asked to prune, whatever the job file says."""

    @cached_property
    def matcher(self) -> Patterns:
        return Patterns(self.patterns)

    def has(self, name: str, origin: Origin) -> bool:
        return not self.patterns or matches(self.matcher, name, origin)


@dataclass
class CompanionFile:
    origin: Origin
    about: Companion
    owners: list[str]
    """The names of its models' records."""


class Inventory:
    """The listings of a job's sources, outputs and state. Making one writes nothing."""

    def __init__(self, job: Job, scope: Scope | None = None) -> None:
        self._job, self._identity, self.scope = job, identity_of(job), scope or Scope()
        self.made_at = time.time()
        self.identities = identities_of(job)
        """Those that the job has had, as far as its models' records show."""
        use_plugin_files(local_copies(job.plugins))
        self.output = open_output(normalize(job.output))
        self.state = state_location(job.output, job.state)
        self._destinations = destinations_of(job)
        outputs = [*dict.fromkeys(destination.location for destination in self._destinations)]
        roots = {split_location(source.path)[0] for source in job.sources}
        places.check_places(outputs, self.state, roots)
        self._is_state_served = any(places.name_within(o, self.state) is not None for o in outputs)
        self.queue = Queue(self.state)
        self.recipes = Recipes(job)
        self.notes = [*self.recipes.plugin_faults]
        listings: dict[tuple[str, bool], Listing] = {}
        self._found = [
            SourceContents(source, (*outputs, self.state), listings) for source in job.sources
        ]
        self._listings = {root: listings[root, deep] for root, deep in sorted(listings)}
        # Records come before the output, so that what another run commits meanwhile looks whole.
        self.records = self.queue.records()
        self.pinned: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        """The pinned models, by the output and the name there of each and of its companions."""
        for record in (record for record in self.records.values() if record.holdings.pinned):
            for name in (record.origin.target, *record.origin.companions):
                self.pinned[record.origin.output, name].append(record.name)
        self._published_versions = _published_versions(self.records.values())
        self.output_stamps = {location: stamps_in(location) for location in outputs}

        self.models: dict[str, Task] = {}
        self.companions: dict[str, CompanionFile] = {}
        self.left_behind: list[str] = []
        """The locations of the files beside the models that are not companions."""
        self.refused: dict[str, Result] = {}
        """What fails before it reaches the queue, by name."""
        self._samples = SampleSearch(self.recipes.registry.sample_readers())
        for found in self._found:
            self._add_source(found)
        data = self.data_of(self.models, self.records)
        self.left_behind = [location for location in self.left_behind if location not in data]
        self.companions = {n: f for n, f in self.companions.items() if f.origin.source not in data}
        self._check_targets(roots)
        self.notes += [
            f"no model matches the override {m}" for m in self.recipes.unused_overrides()
        ]
        self.survey = self._survey(roots)
        self.moved = follow_moves(self.survey, self.records)
        """New origins for the records that a moved source has left behind."""

    def was_read(self, origin: Origin, record: Record) -> bool:
        """Whether the record's commit was made from the files that were listed."""
        read = record.commit.read if record.commit else {}
        entries = {name: self._listings[origin.root].entry(name) for name in read}
        stamps = {name: entry.stamp if entry else "" for name, entry in entries.items()}
        return origin.path in read and stamps == read

    def other_jobs_claim(self, task: Task, record: Record) -> str | None:
        """Why the task may not replace what its record holds, if that is another job's."""
        served = record.holdings.current or record.holdings.staged
        if not served or task.adopt or record.origin.job in identities_of(self._job):
            return None
        same_settings = served.settings in ("", task.recipe.settings)
        is_others = is_another_jobs(record.origin, task.origin, same_settings)
        return another_jobs_error(record.origin) if is_others else None

    def location_of(self, origin: Origin) -> str:
        return output_of(origin, self.state)

    def stamp_of(self, origin: Origin) -> str:
        """The stamp with which a model or companion was listed."""
        return self._listings[origin.root].entries[origin.path].stamp

    def data_of(self, models: Iterable[str], records: Mapping[str, Record]) -> set[str]:
        """The locations of these models' files, as far as workers have found them."""
        return {
            f"{self.models[name].origin.root.rstrip('/')}/{path}"
            for name in models
            if name in records and (commit := records[name].commit)
            for path in commit.read
        }

    def _add_source(self, found: SourceContents) -> None:
        for path in filter(lambda path: not _is_text(path), found.models):
            name = found.listing.store.locate(path).encode(errors="backslashreplace").decode()
            self._refuse(name, name, Cause.BAD_MODEL, "its name is not UTF-8; rename it")
        companions, left = found.companions([*map(normalize, files_of(self._job))])
        found.read_requirements()
        for folder, error in found.unreadable.items():
            self._refuse_unreadable(found, folder, error)
        self.left_behind += map(found.listing.store.locate, left)
        models = [m for m in found.models if _is_text(m) and m not in found.unreadable]
        for destination in self._destinations:
            tasks = {
                path: task for path in models if (task := self._task(found, path, destination))
            }
            beside: dict[str, dict[str, Origin]] = {path: {} for path in tasks}
            requests = _samples_in_source(tasks.values())
            for companion in (c for c in companions if _is_text(c.path) and c.path not in requests):
                if owners := [tasks[path] for path in companion.owners if path in tasks]:
                    origin = self._add_companion(found, companion, owners, destination)
                    for task in owners if destination.is_registry or not companion.is_loose else ():
                        beside[task.origin.path][destination.prefix + origin.target] = origin
            parts = {part: group for group in group_parts(found.models) for part in group}
            for path, task in tasks.items():
                names = map(found.output_name, parts.get(path, ()))
                task = self._with_parts(task, {destination.target(n, n) for n in names})
                tasks[path] = self._with_companions(task, beside[path], destination)
            for task in (tasks | self._pipelines(found, tasks, destination)).values():
                self._add_model(task)

    def _pipelines(
        self, found: SourceContents, tasks: Mapping[str, Task], destination: Destination
    ) -> dict[str, Task]:
        """New tasks, by their paths, for the models that are built as pipelines."""
        joined: list[Task] = []
        for paths in find_pipelines(tasks):
            parts = {part: tasks[path] for part, path in paths.items()}
            if is_judged_whole(parts, self.records):
                companions = self._samples.companions(found, paths[ENCODER])
                stamps = self.output_stamps[destination.location]
                joined += join_parts(parts, companions, self.records, stamps)
        return {task.origin.path: task for task in joined}

    def _with_parts(self, task: Task, names: set[str]) -> Task:
        """A part that is gone from the source is served with the others until it is pruned."""
        if record := self.records.get(task.name):
            names |= {name for name in record.origin.parts if record.beside(name) in self.records}
        parts = tuple(sorted(names - {task.origin.target}))
        return replace(task, origin=task.origin.replace(parts=parts)) if parts else task

    def _add_companion(
        self,
        found: SourceContents,
        companion: Companion,
        owners: list[Task],
        destination: Destination,
    ) -> Origin:
        name = found.output_name(companion.path)
        if companion.is_namesake:
            name = destination.target(name, found.output_name(companion.owners[0]))
        origin = self._origin(found, companion.path, destination, name)
        if not destination.is_registry:
            file = CompanionFile(origin, companion, [])
            file = self.companions.setdefault(destination.prefix + name, file)
            file.owners += [task.name for task in owners]
        return origin

    def _with_companions(
        self, task: Task, beside: Mapping[str, Origin], destination: Destination
    ) -> Task:
        stamps = {origin.path: self.stamp_of(origin) for origin in beside.values()}
        by_target = {origin.target: origin for origin in beside.values()}
        configurations = [by_target[n] for n in configurations_of(task.origin.target, by_target)]
        task = replace(task, configurations=tuple(configurations))
        terms = task.recipe.terms
        is_edited = terms.dims or any(getattr(terms, edit) for edit in INTERFACE_EDITS)
        if configurations and is_edited and not destination.is_registry:
            # A configuration that suits the source may not suit this result, so check each new one.
            digest = digest_of(task.recipe.digest, [stamps[c.path] for c in configurations])
            task = replace(task, recipe=replace(task.recipe, digest=digest))
        if destination.is_registry:  # each version has its own copies, so a change makes a new one
            digest, settings = (
                digest_of(d, stamps) for d in (task.recipe.digest, task.recipe.settings)
            )
            recipe = replace(task.recipe, digest=digest, settings=settings)
            return replace(task, recipe=recipe, companions=beside)
        # A companion that is gone from the source is served with the model until it is pruned.
        earlier = self.records[task.name].origin.companions if task.name in self.records else ()
        names = {name for name in earlier if destination.prefix + name in self.records}
        names.update(origin.target for origin in beside.values())
        if not names:
            return task
        origin = task.origin.replace(companions=tuple(sorted(names)))
        return replace(task, origin=origin, companion_stamps=stamps)

    def _add_model(self, task: Task) -> None:
        if (other := self.models.setdefault(task.name, task)).source != task.source:
            raise ConfigError(
                f"{other.source} and {task.source} would both become {task.name}; "
                "give their sources different `into` folders"
            )

    def _task(self, found: SourceContents, path: str, destination: Destination) -> Task | None:
        plain, entries = found.output_name(path), found.listing.entries
        origin = self._origin(found, path, destination, destination.target(plain, plain))
        name = destination.prefix + origin.target
        if (other := self._other_output(name, origin)) is not None:
            error = f"the state holds a model of this name for {other}; give each job its own state"
            self._refuse(name, origin.source, Cause.CONFIG, error)
            return None
        # A record's name changes with its variant's, and the pin stays with the old name.
        if (pinned := self.pinned.get((origin.output, origin.target))) and name not in pinned:
            error = f"it is pinned under its earlier name; unpin {pinned[0]} to update it"
            self._refuse(name, origin.source, Cause.CONFIG, error)
            return None
        # A guess at its external data, until a worker has read the model.
        namesakes = found.listing.starting_with(splitext(path)[0] + ".")
        size_bytes = entries[path].size_bytes + sum(
            entries[n].size_bytes for n in namesakes if "data" in n[len(path) - 5 :] and n != path
        )
        recipe = self.recipes.for_model(plain, destination.variant, found.runtimes.get(path))
        given = [file for at in recipe.terms.verify.inputs for file in recipe.attachments[at].files]
        samples = self._samples.find(found, path, recipe.terms.samples, given)
        task = Task(
            name,
            origin,
            size_bytes,
            recipe,
            destination.location,
            self.state,
            samples,
            self.made_at,
            predecessor=self._predecessor(origin),
            is_state_served=self._is_state_served,
        )
        if (self.scope.force or self.scope.adopt) and self.scope.has(name, origin):
            task = replace(task, force=self.scope.force, adopt=self.scope.adopt)
        if record := self.records.get(name):
            if claim := self.other_jobs_claim(task, record):
                self._refuse(name, origin.source, Cause.FOREIGN_OUTPUT, claim)
                return None
            if record.holdings.current and not task.adopt:
                self.identities.add(record.origin.job)
        return task

    def _predecessor(self, origin: Origin) -> str:
        """The record of the published version that a server gives up for this one, or ""."""
        if not (version := places.version_of(origin.target)):
            return ""
        published = self._published_versions[origin.output, version[0], basename(origin.target)]
        return max((one for one in published if one[0] < version[1]), default=(0, ""))[1]

    def _origin(
        self, found: SourceContents, path: str, destination: Destination, target: str
    ) -> Origin:
        folders, mount = places.whereabouts(found.root, path)
        return Origin(
            job=self._identity,
            root=found.root,
            path=path,
            folders=folders,
            mount=mount,
            output=""
            if self.state == f"{destination.location}.graphmill"
            else destination.location,
            target=target,
            variant=destination.variant,
        )

    def _other_output(self, name: str, origin: Origin) -> str | None:
        """The output of another job that keeps a model of this name in our state, if any."""
        record = self.records.get(name)
        if (
            not record
            or record.origin.output == origin.output
            or record.origin.job in ("", origin.job)
        ):
            return None
        other = self.location_of(record.origin)
        is_apart = places.name_within(other, self.location_of(origin)) != ""
        return other if is_apart and open_output(other).stat(record.origin.target) else None

    def _refuse_unreadable(self, found: SourceContents, folder: str, error: OSError) -> None:
        """Fail the models that the folder is known to hold, or else the folder itself."""
        location = found.listing.store.locate(folder)
        known = {
            name: record.source
            for name, record in self.records.items()
            if f"{record.source}/".startswith(f"{location}/") and not record.companion
        }
        for name, source in (known or {found.output_name(folder): location}).items():
            reason = error.strerror or error
            self._refuse(name, source, Cause.IO, f"cannot read {location}: {reason}")

    def _refuse(self, name: str, source: str, cause: Cause, error: str) -> None:
        self.refused[name] = Result(source=source, status="failed", cause=cause, error=error)

    def _survey(self, roots: set[str]) -> SourceSurvey:
        wanted = {name: task.origin for name, task in self.models.items()}
        wanted |= {name: file.origin for name, file in self.companions.items()}
        listings = self._listings.values()
        return SourceSurvey(
            job=self._identity,
            outputs={*self.output_stamps, *(origin.output for origin in wanted.values())},
            wanted=wanted,
            models=self.models,
            roots=roots,
            listed={one.store.locate(name) for one in listings for name in one.names},
            unreadable=tuple(one.store.locate(name) for one in listings for name in one.unreadable),
            selects=lambda o: any(f.root == o.root and f.selects(o.path) for f in self._found),
        )

    def _check_targets(self, roots: set[str]) -> None:
        origins = [task.origin for task in self.models.values()]
        origins += [file.origin for file in self.companions.values()]
        folders = set().union(*(listing.folders for listing in self._listings.values()))
        for output in self.output_stamps:
            names = [origin.target for origin in origins if self.location_of(origin) == output]
            places.check_targets(output, names, roots, folders)


def _published_versions(
    records: Iterable[Record],
) -> defaultdict[tuple[str, str, str], list[tuple[int, str]]]:
    """The numbers and records of models like `ranker/3/model.onnx`, by output, folder and file."""
    versions = defaultdict(list)
    for record in (record for record in records if record.holdings.current):
        if version := places.version_of(target := record.origin.target):
            place = (record.origin.output, version[0], basename(target))
            versions[place].append((version[1], record.name))
    return versions


def _samples_in_source(tasks: Iterable[Task]) -> set[str]:
    """If the job's `samples` root is the source itself, samples can have any name there."""
    return {
        name
        for task in tasks
        if task.recipe.terms.samples and (samples := task.samples)
        if samples.root == task.origin.root and not samples.config
        for name in samples.stamps
    }


def _is_text(name: str) -> bool:
    """Other names can be neither recorded nor put in a bucket."""
    return name.isascii() or not any("\ud800" <= c <= "\udfff" for c in name)
