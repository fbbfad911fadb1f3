"""A model's files, samples and settings, as a worker has them on its own disk."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from graphmill.jobs.mirror.source import SourceFiles
from graphmill.jobs.planning.task import Task
from graphmill.jobs.state.stored import digest_of
from graphmill.jobs.stores import Folder, open_source


class Workspace:
    """What the variants of one model share on a worker: its files, samples and exact phase."""

    def __init__(self, task: Task, scratch: Path) -> None:
        self.scratch, self.source = scratch, SourceFiles(task.origin, scratch)
        self.exact_phase = self.new_folder() if task.followers else None
        self._samples: dict[str, tuple[list[str], str]] = {}

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def samples(self, task: Task) -> tuple[list[str], str]:
        """The local paths of the samples that were found by convention, and their digest."""
        if not task.samples:
            return [], ""
        if task.samples.stamp not in self._samples:
            self._samples[task.samples.stamp] = task.samples.fetch(
                self.new_folder(), self.source.path.parent
            )
        return self._samples[task.samples.stamp]

    def settings(self, task: Task) -> dict[str, Any]:
        """The task's settings as JSON data, with local paths."""
        local = partial(self._attachment, task)
        settings = task.recipe.terms.settings().model_dump(mode="json")
        for kind in ("inputs", "libraries"):
            settings["verify"][kind] = [local(path) for path in settings["verify"][kind]]
        for (owner, name), given in task.recipe.option_files.items():
            settings["options"][owner][name] = (
                local(given) if isinstance(given, str) else [*map(local, given)]
            )
        return settings

    def settings_with_samples(self, task: Task) -> dict[str, Any]:
        """The same, with the samples that were found by convention among the inputs."""
        settings = self.settings(task)
        settings["verify"]["inputs"] += self.samples(task)[0]
        return settings

    def _attachment(self, task: Task, path: str) -> str:
        """The local path of a file or folder that the settings name."""
        attachment = task.recipe.attachments[path]
        folder = self.scratch / f"attached-{digest_of(path)}"
        for name, content in attachment.content.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        if attachment.content:
            return str(folder / attachment.name)
        store = open_source(attachment.root)
        if isinstance(store, Folder):
            return store.locate(attachment.name)
        for name in (name for name in attachment.files if not (folder / name).exists()):
            store.fetch(name, folder)
        return str(folder / attachment.name)
