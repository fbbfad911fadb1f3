"""The samples of one file, and the dry run's account of any model's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from graphmill.engine.build.source import open_source
from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.passes.chain import is_lossy
from graphmill.engine.passes.registry import Registry
from graphmill.engine.pipeline.parts import ENCODER
from graphmill.engine.samples.dataset import FEWEST_SAMPLES
from graphmill.engine.settings import Settings
from graphmill.jobs.redaction import redact
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.wording import count_text

if TYPE_CHECKING:  # one file with its inputs given imports nothing that a fleet needs
    from graphmill.jobs.planning.task import Task


def find_for_file(
    model: Path, root: str | None, settings: Settings, registry: Registry, scratch: Path
) -> tuple[Settings, str]:
    """Settings with the samples that a job would find for this file, and where those are."""
    if settings.verify.inputs:
        return settings, ", ".join(settings.verify.inputs)
    from graphmill.jobs.planning.sample_search import SampleSearch

    if samples := SampleSearch(registry.sample_readers()).find_for_file(model, root):
        return _with_inputs(settings, samples.fetch(scratch, scratch)[0]), samples.place
    return settings, ""


def account(model: Path, place: str, settings: Settings, registry: Registry) -> str:
    """How many of the samples at `place` fit, and what follows if they are too few.

    The model is read only if there are samples, and it is not run.
    """
    text, count = "no samples found", 0
    if place:
        try:
            with open_source(model, settings, registry) as source:
                count, misfits = source.samples.count, source.samples.misfits
        except (ConfigError, ModelError) as error:
            return f"it will fail: {error}"
        text = f"{count} different samples in {redact(place)} fit"
        text += f"; skipped {count_text(len(misfits), 'file')} ({misfits[0]})" if misfits else ""
    if is_lossy(settings, registry) and count < FEWEST_SAMPLES:
        return f"{text}; without {FEWEST_SAMPLES}, only exact changes can be made"
    return text if count or not settings.verify.enabled else f"{text}; generated inputs verify it"


def account_of_task(task: Task, registry: Registry) -> str:
    """The same for a job's model, which is downloaded if it has samples."""
    from graphmill.jobs.mirror.source import SourceChanged
    from graphmill.jobs.worker.workspace import Workspace

    if task.pipeline and (encoder := task.pipeline.parts[ENCODER]).name != task.name:
        return f"derived by running its pipeline on the samples of {encoder.name}"
    terms = task.recipe.terms
    if not (place := ", ".join(terms.verify.inputs) or (task.samples and task.samples.place)):
        return account(Path(), "", terms.settings(), registry)
    with scratch_folder() as scratch:
        try:
            (space := Workspace(task, scratch)).source.fetch()
            settings = Settings.model_validate(space.settings(task))
            settings = _with_inputs(settings, space.samples(task)[0])
            return account(space.source.path, place, settings, registry)
        except (ConfigError, ModelError, OSError, SourceChanged) as error:
            return f"it will fail: {redact(str(error))}"


def _with_inputs(settings: Settings, more: Sequence[str]) -> Settings:
    verify = settings.verify.model_copy(update={"inputs": (*settings.verify.inputs, *more)})
    return settings.model_copy(update={"verify": verify})
