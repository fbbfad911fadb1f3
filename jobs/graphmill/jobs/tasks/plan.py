"""Deciding, from listings and records alone, what a run has to do and why."""

from collections.abc import Collection
from pathlib import Path
from posixpath import splitext

from graphmill.engine.errors import ConfigError
from graphmill.jobs.spec.job import Job
from graphmill.jobs.spec.ray_jobs import refuse_package_cache
from graphmill.jobs.state.queue import Queue, Record, state_location
from graphmill.jobs.stores import normalize, open_source, open_store
from graphmill.jobs.tasks.discover import Found, Listing, name_within
from graphmill.jobs.tasks.recipes import Recipes
from graphmill.jobs.tasks.task import Task


class Plan:
    """A job held against the state. Making one writes nothing."""

    def __init__(self, job: Job, limit: int | None = None) -> None:
        self.output = open_store(normalize(job.output))
        self.state = state_location(job.output, job.state)
        self._check_places()
        self.queue = Queue(self.state)
        self.recipes = Recipes(job)
        self.notes = [*self.recipes.plugin_faults]
        listings: dict[tuple[str, bool], Listing] = {}
        ours = (self.output.location, self.state)
        self._found = [Found(source, ours, listings) for source in job.sources]
        self._listings = {listing.store.location: listing for listing in listings.values()}
        self._sources_in_output = self._find_sources_in_output()
        # Records come before the output, so that what another run commits meanwhile looks whole.
        self.records = self.queue.records()
        self.output_stamps = {name: entry.stamp for name, entry in self.output.list().items()}

        self.models: dict[str, Task] = {}
        self.misnamed: list[str] = []
        """Sources whose names are not text, and so can be neither recorded nor put in a bucket."""
        for found in self._found:
            for path in found.models:
                self._add_model(found, path)
        self.notes += [
            f"no model matches the override {m}" for m in self.recipes.unused_overrides()
        ]
        reasons = {name: self.why(task) for name, task in self.models.items()}
        self.settled = [self.models[name] for name, reason in reasons.items() if not reason]
        to_do = [self.models[name] for name, reason in reasons.items() if reason]
        to_do.sort(key=lambda task: (-task.recipe.terms.priority, -task.size_bytes, task.name))
        self.to_do = to_do[:limit]
        self.put_off = to_do[len(self.to_do) :]

    def record(self, task: Task) -> Record:
        return self.records.get(task.name) or Record(name=task.name)

    def why(self, task: Task) -> str | None:
        """Why the task must be done, or None if its last result stands."""
        record = self.record(task)
        if reason := task.why_again(record.commit, self.output_stamps):
            return reason
        if not self.read_the_same(task, record):
            return "source changed"
        return None if record.state == "finished" else "left unfinished"

    def read_the_same(self, task: Task, record: Record) -> bool:
        """Whether the record's commit was made from the files that were listed."""
        read = record.commit.read if record.commit else {}
        entries = {name: self._listings[task.root].entry(name) for name in read}
        stamps = {name: entry.stamp if entry else "" for name, entry in entries.items()}
        return task.path in read and stamps == read

    def companions(self, models: Collection[str]) -> dict[str, Task]:
        """The tasks of copying these models' companions. External data is not among them."""
        commits = filter(None, (self.record(task).commit for task in self.models.values()))
        taken = {name for commit in commits for name in commit.written}
        data = self.read_by_models()
        tasks: dict[str, Task] = {}
        for found in self._found:
            chosen = [path for path in found.models if found.output_name(path) in models]
            for path in filter(_is_text, found.companions(chosen)):
                task = self._task(found, path, companion=True)
                if task.name not in taken and task.source not in data:
                    tasks.setdefault(task.name, task)
        return tasks

    def read_by_models(self) -> set[str]:
        """The locations of the models and of their external data, as far as it is known."""
        return {
            self._listings[task.root].store.locate(name)
            for task in self.models.values()
            if (commit := self.record(task).commit)
            for name in commit.read
        }

    def orphans(self) -> list[Record]:
        """The records whose source is gone. One that this job merely leaves out is not."""
        listed = {
            listing.store.locate(name)
            for listing in self._listings.values()
            for name in listing.names
        }
        return [
            record
            for name, record in sorted(self.records.items())
            if name not in self.models and record.source not in listed and _is_gone(record.source)
        ]

    def has_files(self, record: Record) -> bool:
        """Whether any of the record's files was in the output when it was listed."""
        return bool(record.commit and record.commit.written.keys() & self.output_stamps.keys())

    def _add_model(self, found: Found, path: str) -> None:
        if not _is_text(path):
            self.misnamed.append(found.listing.store.locate(path))
            return
        task = self._task(found, path, companion=False)
        if (other := self.models.setdefault(task.name, task)).source != task.source:
            raise ConfigError(
                f"{other.source} and {task.source} would both become {task.name}; "
                "give their sources different `into` folders"
            )

    def _task(self, found: Found, path: str, companion: bool) -> Task:
        name, entries = found.output_name(path), found.listing.entries
        if name.startswith(self._sources_in_output):
            raise ConfigError(f"{self.output.locate(name)} would be written into a source")
        size_bytes = entries[path].size_bytes
        if not companion:  # a guess at its external data, until a worker has read the model
            namesakes = found.listing.starting_with(splitext(path)[0] + ".")
            size_bytes += sum(
                entries[n].size_bytes for n in namesakes if "data" in n[len(path) - 5 :]
            )
        recipe = self.recipes.for_companions if companion else self.recipes.for_model(name)
        output = self.output.location
        return Task(name, found.root, path, size_bytes, recipe, output, self.state, companion)

    def _check_places(self) -> None:
        for location in (self.output.location, self.state):
            refuse_package_cache(location)
            if "://" not in location and Path(location).is_file():
                raise ConfigError(f"{location} is a file, and a folder is needed")
        if name_within(self.state, self.output.location) is not None:
            raise ConfigError(f"the output cannot be kept in the state, {self.state}")

    def _find_sources_in_output(self) -> tuple[str, ...]:
        names = [name_within(self.output.location, root) for root in self._listings]
        if "" in names:
            raise ConfigError(f"{self.output.location} is the source itself; choose another output")
        return tuple(f"{name}/" for name in names if name)


def _is_text(name: str) -> bool:
    return name.isascii() or not any("\ud800" <= c <= "\udfff" for c in name)


def _is_gone(location: str) -> bool:
    root, _, name = location.rpartition("/")
    try:
        return open_source(root or "/").stat(name) is None
    except OSError:  # out of reach is not gone
        return False
