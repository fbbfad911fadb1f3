"""Delivering results to a model registry, such as MLflow's."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from graphmill.engine.result import Result
from graphmill.jobs.mirror.content import Archive, Bundle
from graphmill.jobs.mirror.rollback import take
from graphmill.jobs.mirror.source import fetch_companion
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.state.claim import Claim
from graphmill.jobs.state.history import Origin, OwnedFiles
from graphmill.jobs.state.queue import Queue, Record
from graphmill.jobs.stores.base import IN_REGISTRY, ModelRegistry

_MAY_QUOTE_REQUESTS = frozenset(
    ["error", "verification_reason", "needs_samples", "blamed", "left_out", "gates", "passes"]
)


class Registration:
    """Like `Delivery`, but a registry only ever gains versions, and keeps its own history."""

    def __init__(self, registry: ModelRegistry, queue: Queue, claim: Claim, scratch: Path) -> None:
        self._archive = Archive(queue)
        self._registry, self._claim, self._scratch = registry, claim, scratch

    def look(self) -> tuple[OwnedFiles, dict[str, str]]:
        holdings = self._claim.record.holdings
        return holdings, self._registry.stamps(holdings.files)

    def settle_names(self, paths: dict[str, Path], _: Callable[[str], bool]) -> dict[str, Path]:
        return paths

    def publish(
        self, bundle: Bundle, result: Result, companions: Mapping[str, Origin], _: Iterable[str]
    ) -> OwnedFiles:
        paths = dict(bundle.paths)
        for origin in companions.values():
            paths = {**fetch_companion(origin, self._scratch)[0].paths, **paths}
        self._claim.confirm()
        model = self._claim.record.origin.target
        figures = {name: value for name, value in result if name not in _MAY_QUOTE_REQUESTS}
        about = Result.model_validate(figures | {"source_digest": bundle.version.source_digest})
        self._registry.register(model, paths, about)
        stamps = {model: ""} | self._registry.stamps([model])
        files = {
            name: file.replace(stamp=stamps.get(name, IN_REGISTRY))
            for name, file in bundle.version.files.items()
        }
        return OwnedFiles(current=bundle.version.replace(files=files, number=1))

    def stage(self, bundle: Bundle) -> OwnedFiles:
        return self._archive.stage(self._claim, bundle)

    def keep(self) -> OwnedFiles:
        return self._claim.record.holdings.replace(staged=None)

    withdraw = keep


def register_staged(
    registry: ModelRegistry, queue: Queue, record: Record, companions: Mapping[str, Origin]
) -> Record:
    """Register the result that a worker has left in the state, if any, and return the record."""
    if not (staged := record.holdings.staged):
        return record
    with ExitStack() as stack, scratch_folder() as scratch:
        claim, bundle = take(stack, queue, record), Archive(queue).bundle(staged, scratch)
        registration = Registration(registry, queue, claim, scratch)
        assert staged.result
        holdings = registration.publish(bundle, staged.result, companions, ())
        return claim.advance(state=record.state, holdings=holdings)
