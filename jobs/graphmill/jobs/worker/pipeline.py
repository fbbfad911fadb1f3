"""A pipeline on a worker: one call builds all its files, and each record then takes its own."""

from collections.abc import Callable, Mapping
from functools import cached_property
from io import UnsupportedOperation
from pathlib import Path
from posixpath import basename
from typing import Any

from graphmill.engine.pipeline.parts import ENCODER
from graphmill.engine.result import Cause, Result
from graphmill.jobs.mirror.delivery import fetch_served
from graphmill.jobs.planning.pipelines import judged_apart
from graphmill.jobs.planning.task import Pipeline, Task
from graphmill.jobs.state.history import Version
from graphmill.jobs.state.queue import Queue
from graphmill.jobs.state.stored import digest_of
from graphmill.jobs.stores import open_output
from graphmill.jobs.worker.isolation import AttemptFailed
from graphmill.jobs.worker.served import Recheck, lost_saving
from graphmill.jobs.worker.workspace import Workspace

Call = Callable[..., Any]
"""Makes a call in a child process."""


class PipelineWork:
    """What the attempts at a pipeline's files share, so that they all get the same outcome."""

    def __init__(self, pipeline: Pipeline, scratch: Path) -> None:
        self._pipeline, self._tasks = pipeline, pipeline.parts
        self._spaces = {part: Workspace(task, scratch) for part, task in self._tasks.items()}
        self._folders = {part: space.new_folder() for part, space in self._spaces.items()}
        self._results: dict[str, Any] = {}
        self._recheck: Recheck | None = None

    def space_of(self, task: Task) -> Workspace:
        return self._spaces[self._part_of(task)]

    @property
    def size_bytes(self) -> int:
        return sum(space.source.size_bytes for space in self._spaces.values())

    @property
    def has_drifted(self) -> bool:
        return self._recheck is not None and self._recheck.passed is False

    def fetch(self, admit: Callable[[int], None]) -> None:
        """Get all the files. `admit` is told their size before each download, and may raise."""
        for space in self._spaces.values():
            if not space.source.digest:
                space.source.fetch(lambda _: admit(self.size_bytes))

    @cached_property
    def digest(self) -> str:
        """Of all the sources and the samples, since each file's result depends on them all."""
        sources = [(space.source.digest, space.source.modes) for space in self._spaces.values()]
        samples = [self._spaces[part].samples(task)[1] for part, task in self._tasks.items()]
        return digest_of(sources, samples, [task.recipe.inputs for task in self._tasks.values()])

    def needs_no_build(self, call: Call) -> bool:
        """Whether only the samples have changed, and the served pipeline is not refused on them."""
        return not self._pipeline.is_outdated and self._still_holds(call)

    def is_served_better(self, call: Call) -> bool:
        """Whether the served pipeline should stay, because the one just built is dearer."""
        new = {part: Result.model_validate(result) for part, result in self._results.items()}
        is_dearer = any(
            version.result and lost_saving(version.result, new[part])
            for part, version in self._served.items()
        )
        return is_dearer and self._still_holds(call)

    def recheck(self, call: Call) -> Recheck:
        """Judge the served files together, on the samples as they are now."""
        if not self._served:
            return Recheck(None, "the output does not hold all of its pipeline")
        if not self._recheck:
            try:
                parts = self._requests(self._fetch_served)
            except UnsupportedOperation as error:
                return Recheck(None, str(error))
            reply = call(call="recheck_pipeline", parts=parts)
            if isinstance(reply, str):
                raise AttemptFailed(Cause.CONFIG, reply)
            self._recheck = Recheck(*reply)
        return self._recheck

    def result_of(self, task: Task, call: Call) -> tuple[Result, Path]:
        """A file's result and its folder. The first to ask has all of them built."""
        if not self._results:
            parts = self._requests(self._output_of)
            versions = {k: v for t in self._tasks.values() for k, v in t.recipe.versions.items()}
            self._results = call(call="optimize_pipeline", parts=parts, versions=versions)
        for space in self._spaces.values():
            space.source.check()
        part = self._part_of(task)
        return Result.model_validate(self._results[part]), self._folders[part]

    def _still_holds(self, call: Call) -> bool:
        results = [version.result for version in self._served.values()]
        if not results or judged_apart(results):
            return False
        return bool(results[0] and results[0].pipeline) and self.recheck(call).passed is not False

    def _part_of(self, task: Task) -> str:
        return next(part for part, other in self._tasks.items() if other.name == task.name)

    @cached_property
    def _served(self) -> Mapping[str, Version]:
        """The output's versions, if each is whole and of today's source and settings."""
        output, versions = open_output(self._tasks[ENCODER].output), {}
        for part, task in self._tasks.items():
            version = Queue(task.state).get(task.name).holdings.current
            if not version or version.source_digest != self._spaces[part].source.digest:
                return {}
            is_whole = version.is_intact(output.stamps(version.files))
            if not is_whole or version.settings not in ("", task.recipe.settings):
                return {}
            versions[part] = version
        return versions

    def _fetch_served(self, part: str) -> Path:
        task, folder = self._tasks[part], self._spaces[part].new_folder()
        return fetch_served(task.output, task.origin.target, self._served[part], folder)

    def _output_of(self, part: str) -> Path:
        return self._folders[part] / basename(self._tasks[part].origin.target)

    def _requests(self, output_of: Callable[[str], Path]) -> dict[str, dict[str, Any]]:
        requests = {}
        for part, space in self._spaces.items():
            settings = space.settings_with_samples(self._tasks[part])
            source, output = str(space.source.path), str(output_of(part))
            requests[part] = {"source": source, "output": output, "settings": settings}
        return requests
