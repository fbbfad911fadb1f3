"""Registered ONNX models as a source: `mlflow://[NAME][@ALIAS, @STAGE, @VERSION or @TAG=VALUE]`."""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from posixpath import dirname, join
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.jobs.stores.base import Entry, Readable
from graphmill.jobs.stores.mlflow.client import (
    OUTPUT_TAG,
    SOURCE_NAME_TAG,
    SOURCE_VERSION_TAG,
    Version,
    artifacts_of,
    connect,
    errors,
    pages,
    versions_of,
)

_STAGES = ("production", "staging", "archived")


class RegisteredModels(Readable):
    """Shows one version of each chosen model, as a folder with the model's name."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        choice, _, self._folder = location.partition("://")[2].partition("/")
        self._name, _, selector = choice.partition("@")
        if not choice:
            raise ConfigError(f"{location}: expected mlflow://NAME[@ALIAS], or mlflow://@latest")
        self._selector = selector or "latest"
        self._client = connect(location)
        self._known_files: dict[tuple[str, str], dict[str, Entry]] = {}

    def list(self, folder: str = "", recursive: bool = True) -> dict[str, Entry]:
        path = join(self._folder, folder).strip("/")
        return self._within(path, recursive, self.each(self._files, self._versions_at(path)))

    def discover(
        self, recursive: bool, on_error: Callable[[str, OSError], None]
    ) -> dict[str, Entry]:
        def files(version: Version) -> dict[str, Entry]:
            try:
                return self._files(version)
            except OSError as error:
                if self._folder:
                    raise
                on_error(version.name, error)
                return {}

        if not (versions := self._versions_at(self._folder)):
            raise ConfigError(f"{self.location}: {self._why_none()}")
        return self._within(self._folder, recursive, self.each(files, versions))

    def stat(self, name: str) -> Entry | None:
        version = self.version_of(name)
        return version and self._files(version).get(join(self._folder, name))

    def fetch(self, name: str, scratch: Path) -> Path:
        if not (version := self.version_of(name)):
            raise FileNotFoundError(f"{self.locate(name)} does not exist")
        downloads, path = scratch / ".mlflow", scratch / name
        for folder in (downloads, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with errors(self.locate(name)):
            artifact = join(self._folder, name).partition("/")[2]
            artifacts = artifacts_of(self._client, version)
            download = artifacts.download_artifacts(artifact, str(downloads))
        return Path(download).replace(path)

    def version_of(self, name: str) -> Version | None:
        """Find the version that the file `name` is taken from now."""
        model = join(self._folder, name).partition("/")[0]
        with errors(self.locate(name)):
            return self._chosen(model).get(model)

    def _versions_at(self, path: str) -> Collection[Version]:
        with errors(self.location):
            return self._chosen(path.partition("/")[0] or self._name).values()

    def _within(
        self, path: str, recursive: bool, listings: Iterable[dict[str, Entry]]
    ) -> dict[str, Entry]:
        return {
            file.removeprefix(self._folder).lstrip("/"): entry
            for listing in listings
            for file, entry in listing.items()
            if (f"/{file}".startswith(join("/", path, "")) if recursive else dirname(file) == path)
        }

    def _chosen(self, name: str) -> dict[str, Version]:
        """Choose a version of the model `name`, or of each model. Of several, the newest wins."""
        if self._name not in ("", name):
            return {}
        versions = versions_of(self._client, name)
        theirs = [v for v in versions if v.status == "READY" and OUTPUT_TAG not in v.tags]
        key, is_tag, value = self._selector.partition("=")
        if is_tag or key == "latest":
            return {v.name: v for v in theirs if not is_tag or v.tags.get(key) == value}
        if key.isdecimal():
            return {v.name: v for v in theirs if int(v.version) == int(key)}
        aliased = self._aliased(name) if versions else set()
        stage = key.lower() if key.lower() in _STAGES else None
        served = [v for v in versions if str(v.current_stage).lower() == stage]
        served += [v for v in versions if (v.name, str(v.version)) in aliased]
        # One of our results stands for its source, if that is a version of the same model.
        by_number = {(v.name, str(v.version)): v for v in versions}
        return {
            v.name: by_number.get((v.name, v.tags.get(SOURCE_VERSION_TAG, "")), v)
            for v in served
            if OUTPUT_TAG not in v.tags or v.tags.get(SOURCE_NAME_TAG) == v.name
        }

    def _aliased(self, name: str) -> set[tuple[str, str]]:
        client, alias = self._client, self._selector
        models = (
            [client.get_registered_model(name)] if name else pages(client.search_registered_models)
        )
        return {(m.name, str(m.aliases[alias])) for m in models if alias in m.aliases}

    def _why_none(self) -> str:
        name = self._folder.partition("/")[0] or self._name
        if self._name not in ("", name):
            return f"an alias or a stage follows @, as in mlflow://{self._name}@{name}"
        with errors(self.location):
            if not versions_of(self._client, name):
                return f"the registry has no version of {name or 'any model'}"
        if self._selector == "latest":
            return "each version is unfinished or is one of Graphmill's results"
        return f"no version has the alias, stage, number or tag {self._selector}"

    def _files(self, version: Version) -> dict[str, Entry]:
        """List a version's files, or none unless it has just one .onnx file, at its top."""
        stamp = f"{version.version}-{version.creation_timestamp}"  # its files never change
        if (version.name, stamp) not in self._known_files:
            with errors(f"mlflow://{version.name}@{version.version}"):
                sizes = self._sizes(version)
            graphs = [path for path in sizes if path.lower().endswith(".onnx")]
            is_onnx = len(graphs) == 1 and "/" not in graphs[0]
            self._known_files[version.name, stamp] = {
                f"{version.name}/{path}": Entry(size, stamp)
                for path, size in sizes.items()
                if is_onnx
            }
        return self._known_files[version.name, stamp]

    def _sizes(self, version: Version) -> dict[str, int]:
        """Raises OSError rather than return nothing, which would let the model be pruned."""
        if version.status != "READY":
            raise OSError(f"its status is {version.status}")
        if OUTPUT_TAG in version.tags:
            raise OSError("it is one of Graphmill's results, and its source has been deleted")
        # MLflow lists a folder that is missing, as on a disk that is not mounted, as empty.
        if not (sizes := dict(_walk(artifacts_of(self._client, version)))):
            raise OSError("its artifact store lists no files for it")
        return sizes


def _walk(artifacts: Any, folder: str | None = None) -> Iterator[tuple[str, int]]:
    for file in artifacts.list_artifacts(folder):
        if file.is_dir:
            yield from _walk(artifacts, file.path)
        else:
            yield file.path, file.file_size or 0
