"""The outputs of a job's variants, and the names that results get in them."""

from dataclasses import dataclass
from functools import cached_property
from posixpath import splitext

from graphmill.engine.errors import ConfigError
from graphmill.jobs.spec.job import Job
from graphmill.jobs.stores import Folder, ModelRegistry, normalize, open_output


@dataclass(frozen=True)
class Destination:
    """Where one variant's results go. A job without variants has one, whose name is empty."""

    variant: str
    location: str
    prefix: str
    """Begins the names of its records, which tells them from those of the job's other outputs."""
    suffix: str

    @cached_property
    def is_registry(self) -> bool:
        return isinstance(open_output(self.location), ModelRegistry)

    def target(self, name: str, model: str) -> str:
        """The name in the output of a model, or of a file that is named after it."""
        stem = splitext(model)[0]
        return stem + self.suffix + name.removeprefix(stem)


def destinations_of(job: Job) -> list[Destination]:
    main = normalize(job.output)
    prefixes, destinations = {main: ""}, []
    for name, variant in job.variants.items():
        location = normalize(variant.output or main)
        destinations.append(
            Destination(name, location, prefixes.setdefault(location, f"{name}:"), variant.suffix)
        )
    if len({(destination.location, destination.suffix) for destination in destinations}) < len(
        destinations
    ):
        raise ConfigError("variants that share an output each need their own `suffix`")
    return destinations or [Destination("", main, "", "")]


def stamps_in(location: str) -> dict[str, str]:
    """List an output: the stamp of each file, by its name."""
    store = open_output(location)
    # A folder in the output that we cannot read is someone else's.
    entries = store.list(on_error=lambda *_: None) if isinstance(store, Folder) else store.list()
    return {name: entry.stamp for name, entry in entries.items()}
