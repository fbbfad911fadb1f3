"""What a publication is to do for one record, and what it may do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphmill.jobs.mirror.content import Bundle
from graphmill.jobs.mirror.ownership import OutputFile
from graphmill.jobs.state.claim import Claim
from graphmill.jobs.state.history import File, Origin
from graphmill.jobs.state.queue import Queue, Record


@dataclass(frozen=True)
class Policy:
    """What the job or the command allows a publication to do."""

    history: int = 0
    """How many earlier versions to keep."""
    adopt: bool = False
    load_time_s: float | None = None


@dataclass(eq=False)
class Change:
    """The new files of one model or companion, and what the output holds in their place."""

    claim: Claim
    bundle: Bundle | None
    """None keeps a model as it is while its companions change, and removes a companion."""
    policy: Policy = Policy()
    seen: dict[str, OutputFile] = field(default_factory=dict, init=False)
    interim: dict[str, Path] = field(default_factory=dict, init=False)
    """The content-named data and then the graph that readers use while the data is replaced."""
    deferred: list[str] = field(default_factory=list, init=False)
    """The files that are written only once readers have switched to the interim ones."""
    written: dict[str, File] = field(default_factory=dict, init=False)

    @property
    def record(self) -> Record:
        return self.claim.record

    @property
    def files(self) -> dict[str, File]:
        return self.bundle.version.files if self.bundle else {}

    def differing(self) -> list[str]:
        """The new files that the output does not hold yet."""

        def is_there(name: str, new: File) -> bool:
            old = self.seen[name].file if name in self.seen else None
            return old is not None and old.digest == new.digest and old.mode in (None, new.mode)

        return [name for name, file in self.files.items() if not is_there(name, file)]

    def replaces(self) -> bool:
        """Whether the output is to hold other files than it does."""
        renamed = bool(self.bundle) and {*self.files} != {*self.record.holdings.files}
        return renamed or bool(self.differing())


class SharedClaim(Claim):
    """A companion's record, which the workers of all its models may update with the same file."""

    def __init__(self, queue: Queue, record: Record, origin: Origin) -> None:
        about = {"origin": origin, "source": origin.source}
        self._changes = {**about, "companion": True, "state": "finished"}
        super().__init__(queue, record.model_copy(update=self._changes), None)

    def advance(self, **changes: Any) -> Record:
        record = self.record
        while not (stored := self._queue.advance(record, **{**self._changes, **changes})):
            record = self._queue.get(record.name)
        self.record = stored
        return stored

    def confirm(self) -> None:
        """Never lost: the claims on the models guard the publication."""
