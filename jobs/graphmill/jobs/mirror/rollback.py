"""Putting an earlier version of models back into the output, from the state alone."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from posixpath import dirname, join, normpath, relpath
from typing import Literal

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Result
from graphmill.jobs.mirror.content import Bundle
from graphmill.jobs.mirror.publish import Change, Mirror, Policy, SharedClaim, companion_record
from graphmill.jobs.mirror.source import SourceChanged, SourceFiles, fetch_companion
from graphmill.jobs.state.claim import Claim, ClaimLost, claimed
from graphmill.jobs.state.history import Holdings, Origin, Version
from graphmill.jobs.state.queue import CLAIM_S, Record

Destination = int | Literal["source"] | None
"""A version's number, the model's source, or None for the version before the current one."""


def earlier_versions(record: Record) -> list[Version]:
    """Those before the current one, the last served first.

    An interrupted publication has put the current one among them.
    """
    current = record.holdings.current
    return [old for old in record.holdings.history if not current or old.number <= current.number]


def choose_version(record: Record, number: int | None) -> Version:
    holdings = record.holdings
    if number is None:
        if earlier := earlier_versions(record):
            return earlier[0]  # a higher number may be one that was rolled back
        raise ConfigError(
            f"{record.name} has no earlier version; `--to source` restores its source"
        )
    if found := [version for version in holdings.history if version.number == number]:
        return found[0]
    kept = ", ".join(str(version.number) for version in holdings.history) or "none"
    raise ConfigError(f"{record.name} has no earlier version {number}; its history has: {kept}")


def roll_back(
    mirror: Mirror, chosen: Sequence[Record], others: Sequence[Record], to: Destination, adopt: bool
) -> list[Record]:
    """Restore the chosen models of one output with their companions, pin them, and return them.

    Everything is fetched and checked before the first file is replaced.
    """
    bundles, companions = {}, dict[str, tuple[Record, Bundle | None]]()
    for record in chosen:
        if record.holdings.writing and record.state == "running" and _is_renewed(record):
            raise OSError(f"{record.name} is being published; try again in {CLAIM_S:g} s")
        if to == "source":
            bundles[record.name], beside = _from_source(mirror, record)
        else:
            bundles[record.name], beside = _from_archive(mirror, record, choose_version(record, to))
        for name, bundle in beside.items():
            first, wanted = companions.setdefault(name, (record, bundle))
            if _fingerprint(wanted) != _fingerprint(bundle):
                raise ConfigError(
                    f"those versions of {first.name} and {record.name} had different copies of "
                    f"{name}; choose matching versions with `history` and --to"
                )
    policy = Policy(adopt=adopt)
    changes = [_companion_change(mirror, *pair, name, policy) for name, pair in companions.items()]
    _check_neighbours(changes, others)
    with ExitStack() as stack:
        models = []
        for record in chosen:
            claim = take(stack, mirror, record)
            history = len(record.holdings.history) + 1
            own = Policy(history, adopt, record.holdings.load_time_s)
            models.append(Change(claim, bundles[record.name], own))
        held = mirror.publish(models, changes)
        _commit_companions(changes, held[len(models) :])
        return [_pin(change, holdings) for change, holdings in zip(models, held, strict=False)]


def _pin(change: Change, holdings: Holdings) -> Record:
    """Commit a restored model. It may have brought back companions that had been pruned."""
    assert change.bundle
    names = {*change.record.origin.companions, *change.bundle.version.companions}
    origin = change.record.origin.model_copy(update={"companions": tuple(sorted(names))})
    return change.claim.advance(
        state="finished", origin=origin, holdings=holdings.replace(pinned=True)
    )


def undo_interrupted(mirror: Mirror, claim: Claim, policy: Policy) -> Holdings:
    """Put back what a publication had begun to replace before it was interrupted."""
    record = claim.record
    if not (current := record.holdings.current):
        return mirror.withdraw(claim, policy)
    if not (kept := [old for old in record.holdings.history if old.number == current.number]):
        return record.holdings
    bundle, beside = _from_archive(mirror, record, kept[0])
    changes = [
        _companion_change(mirror, record, one, name, Policy()) for name, one in beside.items()
    ]
    holdings, *held = mirror.publish([Change(claim, bundle, policy)], changes)
    _commit_companions(changes, held)
    return holdings


def take(stack: ExitStack, mirror: Mirror, record: Record) -> Claim:
    """Claim a record outside the queue's flow. If the work fails, it is left for the next run."""
    claim = stack.enter_context(claimed(mirror.queue, record))

    def give_back() -> None:
        with suppress(ClaimLost, OSError):
            if claim.record.state == "running":
                claim.advance(state="queued" if record.state == "running" else record.state)

    stack.callback(give_back)
    return claim


def _from_archive(
    mirror: Mirror, record: Record, version: Version
) -> tuple[Bundle, dict[str, Bundle | None]]:
    """The version, and its companions by name. None stands for one that it did not have."""
    beside: dict[str, Bundle | None] = dict.fromkeys(record.origin.companions)
    for name, file in version.companions.items():
        beside[name] = mirror.archive.bundle(Version(files={name: file}), mirror.scratch)
    return mirror.archive.bundle(version, mirror.scratch), beside


def _from_source(mirror: Mirror, record: Record) -> tuple[Bundle, dict[str, Bundle | None]]:
    from graphmill.engine.model.load import load_model

    source = SourceFiles(record.origin, mirror.new_folder())
    source.fetch()
    load_model(source.path)  # a truncated source must not replace a result
    result = Result(source=record.origin.source, status="done", published="source")
    paths = mirror.settle_data_names(record, source.copies(record.origin.target), source.has_file)
    beside: dict[str, Bundle | None] = {}
    for name in record.origin.companions:
        origin = _companion_origin(mirror, record, name)
        with suppress(SourceChanged):
            beside[name] = fetch_companion(origin, mirror.new_folder())[0]
    return Bundle.of(paths, "source", source.digest, result), beside


def _companion_origin(mirror: Mirror, model: Record, name: str) -> Origin:
    if (record := mirror.queue.get(companion_record(model, name))).number:
        return record.origin
    origin = model.origin
    path = normpath(join(dirname(origin.path), relpath(name, dirname(origin.target) or ".")))
    return origin.model_copy(update={"path": path, "target": name, "companions": (), "folders": ()})


def _companion_change(
    mirror: Mirror, model: Record, bundle: Bundle | None, name: str, policy: Policy
) -> Change:
    record = mirror.queue.get(companion_record(model, name))
    origin = _companion_origin(mirror, model, name)
    return Change(SharedClaim(mirror.queue, record, origin), bundle, policy)


def _commit_companions(changes: Sequence[Change], held: Sequence[Holdings]) -> None:
    """Without a commit, the next run compares each companion with its source again."""
    for change, holdings in zip(changes, held, strict=True):
        if holdings != change.record.holdings:
            change.claim.advance(holdings=holdings, commit=None)


def _check_neighbours(changes: Sequence[Change], others: Sequence[Record]) -> None:
    """Refuse to change a companion under a model that is not being rolled back."""
    changed = {
        change.record.origin.target
        for change in changes
        if _fingerprint(change.bundle)
        != ((now := change.record.holdings.current) and now.fingerprint)
    }
    for other in others:
        if other.holdings.current and (shared := changed.intersection(other.origin.companions)):
            name = min(shared)
            raise ConfigError(
                f"{name} would change, and {other.name} is served with it too; "
                f"roll back all of them, with the pattern /{dirname(name)}"
            )


def _is_renewed(record: Record) -> bool:
    return abs(time.time() - record.updated_at) < CLAIM_S


def _fingerprint(bundle: Bundle | None) -> str | None:
    return bundle.version.fingerprint if bundle else None
