"""Putting an earlier version of models back into the output, from the state alone."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from posixpath import dirname, join, normpath, relpath
from typing import Literal

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Result
from graphmill.jobs.mirror.change import Change, Policy, SharedClaim
from graphmill.jobs.mirror.content import Bundle
from graphmill.jobs.mirror.publish import Mirror
from graphmill.jobs.mirror.source import SourceChanged, SourceFiles, fetch_companion
from graphmill.jobs.state.claim import Claim, ClaimLost, claimed
from graphmill.jobs.state.history import Origin, OwnedFiles, Version
from graphmill.jobs.state.queue import CLAIM_S, Queue, Record

Destination = int | Literal["source"] | None
"""A version's number, the model's source, or None for the version before the current one."""
_Beside = dict[str, Bundle | None]
"""A version's companions by name. None stands for one that it did not have."""


def earlier_versions(record: Record) -> list[Version]:
    """Those before the current one, the last served first.

    An interrupted publication has put the current one among them.
    """
    current = record.holdings.current
    return [old for old in record.holdings.history if not current or old.number <= current.number]


def choose_version(record: Record, number: int | None) -> Version:
    holdings = record.holdings
    if number is None:
        if holdings.is_rolling_back and holdings.rolled_back_to:
            return holdings.rolled_back_to
        if earlier := earlier_versions(record):
            return earlier[0]  # a higher number may be one that was rolled back
        raise ConfigError(
            f"{record.name} has no earlier version; `--to source` restores its source"
        )
    known = filter(None, (holdings.rolled_back_to, *holdings.history))
    if found := [version for version in known if version.number == number]:
        return found[0]
    kept = ", ".join(str(version.number) for version in holdings.history) or "none"
    raise ConfigError(f"{record.name} has no earlier version {number}; its history has: {kept}")


def roll_back(
    mirror: Mirror, chosen: Sequence[Record], others: Sequence[Record], to: Destination, adopt: bool
) -> list[Record]:
    """Restore the chosen models of one output with their companions, pin them, and return them.

    Everything is fetched and checked first, and the records say where they are going before a file
    is replaced. Until `end_rollback`, a rollback without a destination goes to the same version.
    """
    wanted = {}
    for record in chosen:
        holdings = record.holdings
        if (holdings.writing or holdings.is_rolling_back) and record.is_claimed:
            raise OSError(f"{record.name} is being published; try again in {CLAIM_S:g} s")
        if to == "source":
            wanted[record.name] = _from_source(mirror, record)
        else:
            wanted[record.name] = _from_archive(mirror, record, choose_version(record, to))
    companions = _companion_changes(mirror, [(r, wanted[r.name][1]) for r in chosen], adopt)
    _check_neighbours(companions, others)
    with ExitStack() as stack:
        models = []
        for record in chosen:
            policy = Policy(len(record.holdings.history) + 1, adopt, record.holdings.load_time_s)
            models.append(Change(take(stack, mirror.queue, record), wanted[record.name][0], policy))
        mirror.check([*models, *companions])
        for change in models:
            _pin(mirror, change.claim, *wanted[change.record.name], is_archived=to != "source")
        restored = []
        for change, holdings in zip(models, _publish(mirror, models, companions), strict=True):
            assert holdings.current and holdings.rolled_back_to
            numbered = holdings.current.replace(companions=holdings.rolled_back_to.companions)
            holdings = holdings.replace(rolled_back_to=numbered)
            restored.append(change.claim.advance(state="finished", holdings=holdings))
            mirror.ownership.mark_pin(restored[-1])
        return restored


def end_rollback(queue: Queue, name: str) -> Record:
    """Note that a rollback is complete, so that the next one goes further back."""
    while (record := queue.get(name)).holdings.is_rolling_back and record.state != "running":
        queue.advance(record, holdings=record.holdings.replace(is_rolling_back=False))
    return record


def _pin(mirror: Mirror, claim: Claim, bundle: Bundle, beside: _Beside, is_archived: bool) -> None:
    """Record a rollback's destination. It may bring back companions that had been pruned."""
    record, companions = claim.record, [*filter(None, beside.values())]
    files = {name: file for one in companions for name, file in one.version.files.items()}
    target = bundle.version.replace(companions=files)
    claim.advance(
        origin=record.origin.replace(companions=tuple(sorted(beside))),
        holdings=record.holdings.replace(pinned=True, rolled_back_to=target, is_rolling_back=True),
    )
    for one in () if is_archived else (bundle, *companions):
        mirror.archive.add(one)


def undo_interrupted(mirror: Mirror, claim: Claim, policy: Policy) -> OwnedFiles:
    """Put back what a publication had begun to replace before it was interrupted."""
    record = claim.record
    if not (current := record.holdings.current):
        return mirror.withdraw(claim, policy)
    if not (kept := [old for old in record.holdings.history if old.number == current.number]):
        return record.holdings
    bundle, beside = _from_archive(mirror, record, kept[0])
    companions = _companion_changes(mirror, [(record, beside)], adopt=False)
    return _publish(mirror, [Change(claim, bundle, policy)], companions)[0]


def take(stack: ExitStack, queue: Queue, record: Record) -> Claim:
    """Claim a record outside the queue's flow. If the work fails, it is left for the next run."""
    claim = stack.enter_context(claimed(queue, record))

    def give_back() -> None:
        with suppress(ClaimLost, OSError):
            if claim.record.state == "running":
                claim.advance(state="queued" if record.state == "running" else record.state)

    stack.callback(give_back)
    return claim


def _from_archive(mirror: Mirror, record: Record, version: Version) -> tuple[Bundle, _Beside]:
    beside: _Beside = dict.fromkeys(record.origin.companions)
    for name, file in version.companions.items():
        beside[name] = mirror.archive.bundle(Version(files={name: file}), mirror.scratch)
    return mirror.archive.bundle(version, mirror.scratch), beside


def _from_source(mirror: Mirror, record: Record) -> tuple[Bundle, _Beside]:
    from graphmill.engine.model.load import load_model

    source = SourceFiles(record.origin, mirror.new_folder())
    source.fetch()
    load_model(source.path)  # a truncated source must not replace a result
    result = Result(source=record.origin.source, status="done", published="source")
    paths = mirror.settle_data_names(record, source.copies(record.origin.target), source.has_file)
    beside: _Beside = dict.fromkeys(record.origin.companions)
    for name in record.origin.companions:
        origin = _companion_origin(mirror, record, name)
        with suppress(SourceChanged):
            beside[name] = fetch_companion(origin, mirror.new_folder())[0]
    return Bundle.of(paths, "source", source.digest, result), beside


def _companion_origin(mirror: Mirror, model: Record, name: str) -> Origin:
    if (record := mirror.queue.get(model.beside(name))).number:
        return record.origin
    origin = model.origin
    path = normpath(join(dirname(origin.path), relpath(name, dirname(origin.target) or ".")))
    return origin.replace(path=path, target=name, companions=(), folders=())


def _companion_changes(
    mirror: Mirror, models: Sequence[tuple[Record, _Beside]], adopt: bool
) -> list[Change]:
    changes: dict[str, tuple[Record, Change]] = {}
    for model, beside in models:
        for name, bundle in beside.items():
            record, origin = (
                mirror.queue.get(model.beside(name)),
                _companion_origin(mirror, model, name),
            )
            change = Change(SharedClaim(mirror.queue, record, origin), bundle, Policy(adopt=adopt))
            first, wanted = changes.setdefault(name, (model, change))
            if _fingerprint(wanted.bundle) != _fingerprint(bundle):
                raise ConfigError(
                    f"those versions of {first.name} and {model.name} had different copies of "
                    f"{name}; choose matching versions with `history` and --to"
                )
    return [change for _, change in changes.values()]


def _publish(mirror: Mirror, models: list[Change], companions: list[Change]) -> list[OwnedFiles]:
    """Companions are left without a commit, so the next run compares each with its source."""
    held = mirror.publish(models, companions)
    for change, holdings in zip(companions, held[len(models) :], strict=True):
        if holdings != change.record.holdings:
            change.claim.advance(holdings=holdings, commit=None)
    return held[: len(models)]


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


def _fingerprint(bundle: Bundle | None) -> str | None:
    return bundle.version.fingerprint if bundle else None
