"""Deciding, from listings and records alone, what a run has to do and why."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from posixpath import splitext

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Cause, Result
from graphmill.jobs.mirror import places
from graphmill.jobs.mirror.companions import Companion
from graphmill.jobs.mirror.prune import Survey, find_orphans, follow_moves
from graphmill.jobs.spec.job import Job, files_of, identity_of
from graphmill.jobs.spec.patterns import Patterns
from graphmill.jobs.spec.plugin_files import local_copies
from graphmill.jobs.state.control import matches
from graphmill.jobs.state.history import Origin
from graphmill.jobs.state.queue import Queue, Record, output_of, state_location
from graphmill.jobs.state.stored import digest_of
from graphmill.jobs.stores import Folder, ModelRegistry, normalize, open_output, use_plugin_files
from graphmill.jobs.tasks.discover import Found, Listing, split_location
from graphmill.jobs.tasks.recipes import Recipes
from graphmill.jobs.tasks.samples import SampleIndex, Samples
from graphmill.jobs.tasks.task import Task


@dataclass(frozen=True)
class Scope:
    """What one run does with a job."""

    patterns: Sequence[str] = ()
    """Work only on the models that match."""
    limit: int | None = None
    force: bool = False
    adopt: bool = False


@dataclass(frozen=True)
class Outlet:
    """Where one variant's results go. A job without variants has one, whose name is empty."""

    variant: str
    location: str
    prefix: str
    """Begins the names of its records, which tells them from those of the job's other outputs."""
    suffix: str

    def target(self, name: str, model: str) -> str:
        """The name in the output of a model, or of a file that is named after it."""
        stem = splitext(model)[0]
        return stem + self.suffix + name.removeprefix(stem)


@dataclass
class CompanionFile:
    origin: Origin
    about: Companion
    owners: list[str]
    """The names of its models' records."""


class Plan:
    """A job compared with the state. Making one writes nothing."""

    def __init__(self, job: Job, scope: Scope | None = None) -> None:
        self.scope, self._job, self._identity = scope or Scope(), job, identity_of(job)
        use_plugin_files(local_copies(job.plugins))
        self.output = open_output(normalize(job.output))
        self.state = state_location(job.output, job.state)
        self._outlets = _outlets_of(job)
        outputs = [*dict.fromkeys(outlet.location for outlet in self._outlets)]
        roots = {split_location(source.path)[0] for source in job.sources}
        places.check_places(outputs, self.state, roots)
        self.queue = Queue(self.state)
        self.recipes = Recipes(job)
        self.notes = [*self.recipes.plugin_faults]
        listings: dict[tuple[str, bool], Listing] = {}
        self._found = [Found(source, (*outputs, self.state), listings) for source in job.sources]
        self._listings = {root: listings[root, deep] for root, deep in sorted(listings)}
        # Records come before the output, so that what another run commits meanwhile looks whole.
        self.records = self.queue.records()
        self.output_stamps = {location: _stamps_in(location) for location in outputs}

        self.models: dict[str, Task] = {}
        self.companions: dict[str, CompanionFile] = {}
        self.left_behind: list[str] = []
        """The locations of the files beside the models that are not companions."""
        self.refused: dict[str, Result] = {}
        """What fails before it reaches the queue, by name."""
        self._sample_roots: dict[str, SampleIndex] = {}
        for found in self._found:
            self._add_source(found)
        self._check_targets(roots)
        self.notes += [
            f"no model matches the override {m}" for m in self.recipes.unused_overrides()
        ]
        self.survey = self._survey(roots)
        self.moved = follow_moves(self.survey, self.records)
        """New origins for the records that a moved source has left behind."""
        self._choose_work()

    def record(self, task: Task) -> Record:
        return self.records.get(task.name) or Record(name=task.name)

    def location_of(self, origin: Origin) -> str:
        return output_of(origin, self.state)

    def is_chosen(self, name: str, origin: Origin) -> bool:
        return not self.scope.patterns or matches(self._patterns, name, origin)

    def why(self, task: Task) -> str | None:
        """Why the task must be done, or None if its last result stands."""
        record = self.record(task)
        if record.holdings.pinned:
            return None
        if reason := task.why_again(record, self.output_stamps[task.output]):
            return reason
        if not self.read_the_same(task, record):
            return "source changed"
        if record.commit and record.commit.samples_stamp != (
            task.samples.stamp if task.samples else ""
        ):
            return "samples changed"
        return None if record.state == "finished" else "left unfinished"

    def why_copy(self, name: str) -> str | None:
        """Why a companion must be copied, or None if the output has it."""
        origin, record = self.companions[name].origin, self.records.get(name)
        if not (record and record.holdings.current):
            return "new"
        if not self._has_read(origin, record) or record.holdings.writing:
            return "source changed"
        stamp = self.output_stamps[self.location_of(origin)].get(origin.target)
        if [stamp] != [file.stamp for file in record.holdings.files.values()]:
            return "output changed" if stamp else "output missing"
        return None

    def read_the_same(self, task: Task, record: Record) -> bool:
        """Whether the record's commit was made from the files that were listed."""
        return self._has_read(task.origin, record)

    def is_stale(self, task: Task) -> bool:
        """Whether the output holds a version of the model that is older than its source."""
        record = self.record(task)
        if not (current := record.holdings.current):
            return False
        if not record.commit or record.commit.digest != current.source_digest:
            return True
        return not self.read_the_same(task, record)

    def data_of(self, models: Iterable[str]) -> set[str]:
        """The locations of these models' files, as far as workers have found them."""
        return {
            f"{self.models[name].origin.root.rstrip('/')}/{path}"
            for name in models
            if (commit := self.record(self.models[name]).commit)
            for path in commit.read
        }

    def orphans(self) -> dict[str, str]:
        """The job's records that it no longer wants, by name, each with the reason."""
        records = {
            name: record.model_copy(update={"origin": self.moved[name]})
            if name in self.moved
            else record
            for name, record in self.records.items()
            if self.is_chosen(name, record.origin)
        }
        return find_orphans(self.survey, records)

    def _has_read(self, origin: Origin, record: Record) -> bool:
        read = record.commit.read if record.commit else {}
        entries = {name: self._listings[origin.root].entry(name) for name in read}
        stamps = {name: entry.stamp if entry else "" for name, entry in entries.items()}
        return origin.path in read and stamps == read

    def _choose_work(self) -> None:
        self._patterns = Patterns(self.scope.patterns)
        chosen = [task for name, task in self.models.items() if self.is_chosen(name, task.origin)]
        if self.scope.patterns:
            self.refused = {n: r for n, r in self.refused.items() if self._patterns.match(n)}
            if not (chosen or self.refused or self.orphans()):
                raise ConfigError(f"no model matches {' or '.join(self.scope.patterns)}")
        for task in chosen if self.scope.force or self.scope.adopt else ():
            self.models[task.name] = replace(task, force=self.scope.force, adopt=self.scope.adopt)
        chosen = [self.models[task.name] for task in chosen]
        reasons = {task.name: self.why(task) for task in chosen}
        self.settled = [task for task in chosen if not reasons[task.name]]
        to_do = [task for task in chosen if reasons[task.name]]
        to_do.sort(key=lambda task: (-task.recipe.terms.priority, -task.size_bytes, task.source))
        sources = {*[*dict.fromkeys(task.source for task in to_do)][: self.scope.limit]}
        self.to_do = [task for task in to_do if task.source in sources]
        self.put_off = [task for task in to_do if task.source not in sources]

    def _add_source(self, found: Found) -> None:
        for path in filter(lambda path: not _is_text(path), found.models):
            name = found.listing.store.locate(path).encode(errors="backslashreplace").decode()
            self._refuse(name, name, Cause.BAD_MODEL, "its name is not UTF-8; rename it")
        for folder, error in found.unreadable.items():
            self._refuse_unreadable(found, folder, error)
        companions, left = found.companions([*map(normalize, files_of(self._job))])
        models = [*filter(_is_text, found.models)]
        for outlet in self._outlets:
            tasks = {path: task for path in models if (task := self._task(found, path, outlet))}
            beside: dict[str, dict[str, Origin]] = {path: {} for path in tasks}
            for companion in companions:
                owners = [tasks[path] for path in companion.owners if path in tasks]
                if owners and _is_text(companion.path):
                    name = found.output_name(companion.path)
                    if companion.is_namesake:
                        name = outlet.target(name, found.output_name(companion.owners[0]))
                    origin = self._origin(found, companion.path, outlet, name)
                    for task in owners if not companion.is_loose else ():
                        beside[task.origin.path][outlet.prefix + name] = origin
                    file = CompanionFile(origin, companion, [])
                    self.companions.setdefault(outlet.prefix + name, file).owners += [
                        t.name for t in owners
                    ]
            for path, task in tasks.items():
                self._add_model(task, beside[path])
        data = self.data_of(self.models)
        self.left_behind += [p for p in map(found.listing.store.locate, left) if p not in data]
        for name in [n for n, file in self.companions.items() if file.origin.source in data]:
            del self.companions[name]

    def _task(self, found: Found, path: str, outlet: Outlet) -> Task | None:
        plain, entries = found.output_name(path), found.listing.entries
        origin = self._origin(found, path, outlet, outlet.target(plain, plain))
        name = outlet.prefix + origin.target
        if (other := self._other_output(name, origin)) is not None:
            error = f"the state holds a model of this name for {other}; give each job its own state"
            self._refuse(name, origin.source, Cause.CONFIG, error)
            return None
        # A guess at its external data, until a worker has read the model.
        namesakes = found.listing.starting_with(splitext(path)[0] + ".")
        size_bytes = entries[path].size_bytes + sum(
            entries[n].size_bytes for n in namesakes if "data" in n[len(path) - 5 :] and n != path
        )
        recipe = self.recipes.for_model(plain, outlet.variant)
        samples = (
            None if recipe.terms.verify.inputs else self._samples(found, path, recipe.terms.samples)
        )
        return Task(name, origin, size_bytes, recipe, outlet.location, self.state, samples)

    def _add_model(self, task: Task, beside: Mapping[str, Origin]) -> None:
        if isinstance(open_output(task.output), ModelRegistry):  # each version holds them all
            stamps = [self._listings[o.root].entries[o.path].stamp for o in beside.values()]
            recipe = replace(task.recipe, digest=digest_of(task.recipe.digest, stamps))
            task = replace(task, recipe=recipe, companions=beside)
            self.companions = {
                n: file for n, file in self.companions.items() if task.name not in file.owners
            }
        else:  # a companion that is gone from the source is served with it until it is pruned
            prefix = task.name.removesuffix(task.origin.target)
            names = {n for n in self.record(task).origin.companions if prefix + n in self.records}
            names.update(origin.target for origin in beside.values())
            task = replace(
                task, origin=task.origin.model_copy(update={"companions": tuple(sorted(names))})
            )
        if (other := self.models.setdefault(task.name, task)).source != task.source:
            raise ConfigError(
                f"{other.source} and {task.source} would both become {task.name}; "
                "give their sources different `into` folders"
            )

    def _origin(self, found: Found, path: str, outlet: Outlet, target: str) -> Origin:
        return Origin(
            job=self._identity,
            root=found.root,
            path=path,
            folders=places.folder_inodes(found.root, path),
            output="" if self.state == f"{outlet.location}.graphmill" else outlet.location,
            target=target,
            variant=outlet.variant,
        )

    def _samples(self, found: Found, path: str, root: str | None) -> Samples | None:
        if root and root not in self._sample_roots:
            listing = Listing(normalize(root), True, ())
            if not listing.entries:
                raise ConfigError(f"samples: {root} is missing or empty")
            self._sample_roots[root] = listing.samples
        named = (
            self._sample_roots[root].by_name(found.output_name(path), found.output_names)
            if root
            else None
        )
        return named or found.listing.samples.beside(path)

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

    def _refuse_unreadable(self, found: Found, folder: str, error: OSError) -> None:
        """Fail the models that the folder is known to hold, or else the folder itself."""
        location = found.listing.store.locate(folder)
        known = {
            name: record.source
            for name, record in self.records.items()
            if f"{record.source}/".startswith(f"{location}/") and not record.companion
        }
        for name, source in (known or {found.output_name(folder): location}).items():
            self._refuse(name, source, Cause.IO, f"cannot read {location}: {error.strerror}")

    def _refuse(self, name: str, source: str, cause: Cause, error: str) -> None:
        self.refused[name] = Result(source=source, status="failed", cause=cause, error=error)

    def _check_targets(self, roots: set[str]) -> None:
        origins = [task.origin for task in self.models.values()]
        origins += [file.origin for file in self.companions.values()]
        folders = set().union(*(listing.folders for listing in self._listings.values()))
        for output in self.output_stamps:
            names = [origin.target for origin in origins if self.location_of(origin) == output]
            places.check_targets(output, names, roots, folders)

    def _survey(self, roots: set[str]) -> Survey:
        wanted = {name: task.origin for name, task in self.models.items()}
        wanted |= {name: file.origin for name, file in self.companions.items()}
        listings, takes_over = self._listings.values(), self.scope.adopt and self.scope.patterns
        return Survey(
            job=self._identity,
            outputs={*self.output_stamps, *(origin.output for origin in wanted.values())},
            wanted=wanted,
            roots=roots,
            listed={one.store.locate(name) for one in listings for name in one.names},
            unreadable=tuple(one.store.locate(name) for one in listings for name in one.unreadable),
            selects=lambda o: any(f.root == o.root and f.selects(o.path) for f in self._found),
            claims=lambda record: bool(takes_over) and self.is_chosen(record.name, record.origin),
        )


def _outlets_of(job: Job) -> list[Outlet]:
    main = normalize(job.output)
    prefixes, outlets = {main: ""}, []
    for name, variant in job.variants.items():
        location = normalize(variant.output or main)
        outlets.append(
            Outlet(name, location, prefixes.setdefault(location, f"{name}:"), variant.suffix)
        )
    if len({(outlet.location, outlet.suffix) for outlet in outlets}) < len(outlets):
        raise ConfigError("variants that share an output each need their own `suffix`")
    return outlets or [Outlet("", main, "", "")]


def _stamps_in(location: str) -> dict[str, str]:
    store = open_output(location)
    # A folder in the output that we cannot read is someone else's.
    entries = store.list(on_error=lambda *_: None) if isinstance(store, Folder) else store.list()
    return {name: entry.stamp for name, entry in entries.items()}


def _is_text(name: str) -> bool:
    """Other names can be neither recorded nor put in a bucket."""
    return name.isascii() or not any("\ud800" <= c <= "\udfff" for c in name)
