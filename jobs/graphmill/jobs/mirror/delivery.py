"""Delivering results to an output: a worker's one model, or the driver's staged unit."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from io import UnsupportedOperation
from pathlib import Path

from graphmill.engine.result import Result
from graphmill.jobs.mirror.change import Change, Policy, SharedClaim
from graphmill.jobs.mirror.content import Bundle, content_digest
from graphmill.jobs.mirror.ownership import ForeignFiles, another_jobs_error, is_another_jobs
from graphmill.jobs.mirror.publish import Mirror
from graphmill.jobs.mirror.registration import Registration
from graphmill.jobs.mirror.rollback import take, undo_interrupted
from graphmill.jobs.mirror.source import fetch_companion
from graphmill.jobs.state.claim import Claim
from graphmill.jobs.state.history import File, Origin, OwnedFiles, Version
from graphmill.jobs.state.queue import Commit, Queue, Record
from graphmill.jobs.stores import ModelRegistry, open_output, open_source


class Delivery:
    """Delivers to a folder or a bucket. The methods return the holdings to commit."""

    def __init__(self, mirror: Mirror, claim: Claim, policy: Policy) -> None:
        self._mirror, self._claim, self._policy = mirror, claim, policy

    def look(self) -> tuple[OwnedFiles, dict[str, str]]:
        """Return the holdings with the stamps that unchanged files have now, and all stamps.

        Raises ForeignFiles if someone has changed the graph, so that it is not built in vain.
        """
        record = self._claim.record
        holdings, seen = record.holdings, self._mirror.ownership.inspect(record)
        if not self._policy.adopt and record.origin.target in holdings.files:
            self._mirror.ownership.check(record, seen, {record.origin.target: File(digest="new")})
        if holdings.current:
            files = {
                name: file.replace(stamp=seen[name].file.stamp)
                if name in seen and seen[name].file.digest == file.digest
                else file
                for name, file in holdings.files.items()
            }
            holdings = holdings.replace(current=holdings.current.replace(files=files))
        return holdings, {name: found.file.stamp for name, found in seen.items()}

    def settle_names(
        self, paths: dict[str, Path], in_source: Callable[[str], bool]
    ) -> dict[str, Path]:
        return self._mirror.settle_data_names(self._claim.record, paths, in_source)

    def publish(
        self,
        bundle: Bundle,
        result: Result,
        companions: Mapping[str, Origin],
        displaced: Iterable[str],
    ) -> OwnedFiles:
        change = Change(self._claim, bundle, self._policy)
        return publish_unit(self._mirror, [change], companions, self._policy.adopt, displaced)[0]

    def stage(self, bundle: Bundle) -> OwnedFiles:
        """Raises ForeignFiles now, so that a model that cannot go out holds the others back."""
        if not self._policy.adopt:
            record, ownership = self._claim.record, self._mirror.ownership
            ownership.check(record, ownership.inspect(record, bundle.paths), bundle.version.files)
        return self._mirror.archive.stage(self._claim, bundle)

    def withdraw(self) -> OwnedFiles:
        return self._mirror.withdraw(self._claim, self._policy).replace(staged=None)

    def keep(self) -> OwnedFiles:
        if is_half_published(self._claim.record):
            with suppress(OSError, ForeignFiles):  # then the next run tries again
                return undo_interrupted(self._mirror, self._claim, self._policy)
        return self._claim.record.holdings.replace(staged=None)


def open_delivery(
    output: str, queue: Queue, claim: Claim, policy: Policy, scratch: Path
) -> Delivery | Registration:
    if isinstance(place := open_output(output), ModelRegistry):
        return Registration(place, queue, claim, scratch)
    return Delivery(Mirror(output, queue, scratch), claim, policy)


def fetch_served(output: str, graph: str, version: Version, scratch: Path) -> Path:
    """Return the local path of a served graph, with its data beside it.

    Raises UnsupportedOperation if a registry cannot give this version back.
    """
    if not isinstance(place := open_output(output), ModelRegistry):
        return {name: place.fetch(name, scratch) for name in version.files}[graph]
    if content_digest([path := place.fetch(graph, scratch)]) != version.files[graph].digest:
        raise UnsupportedOperation(f"{place.locate(graph)} is not the last result")
    return path


def publish_unit(
    mirror: Mirror,
    models: list[Change],
    companions: Mapping[str, Origin],
    adopt: bool = False,
    displaced: Iterable[str] = (),
    only_if_unchanged: bool = False,
) -> list[OwnedFiles]:
    """Publish models together with companions from the source, and commit the companions' records.

    `only_if_unchanged` passes over the companions whose content is not what was published last.
    """
    changes, commits = [], []
    for name, origin in companions.items():
        record = mirror.queue.get(name)
        if _is_current(mirror, record, origin):  # another model's worker has published it
            continue
        bundle, read = fetch_companion(origin, mirror.new_folder())
        last = record.holdings.current
        if only_if_unchanged and not (last and last.fingerprint == bundle.version.fingerprint):
            continue
        if last and not adopt and is_another_jobs(record.origin, origin):
            if last.fingerprint == bundle.version.fingerprint:
                continue
            raise ForeignFiles({}, another_jobs_error(record.origin))
        changes.append(
            Change(SharedClaim(mirror.queue, record, origin), bundle, Policy(adopt=adopt))
        )
        result = Result(source=origin.source, status="done")
        commits.append(Commit(result=result, run="", recipe="copy", allowance="", read=read))
    held = mirror.publish(models, changes, displaced)
    for change, commit, holdings in zip(changes, commits, held[len(models) :], strict=True):
        change.claim.advance(commit=commit, holdings=holdings)
    return held[: len(models)]


def publish_staged(
    mirror: Mirror,
    models: Iterable[tuple[Record, Policy]],
    companions: Mapping[str, Origin],
    adopt: bool,
    displaced: Iterable[str],
) -> list[Record]:
    """Publish the results that workers have left in the state, and return the models' records."""
    with ExitStack() as stack:
        changes, states = [], []
        for record, policy in models:
            staged = record.holdings.staged
            bundle = mirror.archive.bundle(staged, mirror.scratch) if staged else None
            changes.append(Change(take(stack, mirror.queue, record), bundle, policy))
            states.append(record.state)
        held = publish_unit(mirror, changes, companions, adopt, displaced)
        return [
            change.claim.advance(state=state, holdings=holdings)
            for change, state, holdings in zip(changes, states, held, strict=True)
        ]


def undo_staged(mirror: Mirror, record: Record, policy: Policy) -> Record:
    """Put back what the output held before a staged result began to go out. It stays staged."""
    with ExitStack() as stack:
        holdings = undo_interrupted(mirror, claim := take(stack, mirror.queue, record), policy)
        return claim.advance(
            state=record.state, holdings=holdings.replace(staged=record.holdings.staged)
        )


def is_half_published(record: Record) -> bool:
    return bool(record.holdings.writing) or record.holdings.is_retired


def differ_in_output(mirror: Mirror, companions: Iterable[Origin]) -> bool:
    """Whether the output holds other content than the source for any of these companions."""
    for origin in companions:
        files = fetch_companion(origin, mirror.new_folder())[0].version.files
        seen = mirror.ownership.inspect(Record(name=origin.target), files)
        if any(old.file.digest != files[name].digest for name, old in seen.items()):
            return True
    return False


def _is_current(mirror: Mirror, record: Record, origin: Origin) -> bool:
    if not (record.commit and record.holdings.current) or record.holdings.writing:
        return False
    written = {name: file.stamp for name, file in record.holdings.files.items()}
    read = open_source(origin.root).stamps([origin.path])
    return read == record.commit.read and mirror.store.stamps(written) == written
