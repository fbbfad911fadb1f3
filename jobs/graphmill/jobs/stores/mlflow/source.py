"""Registered ONNX models as a source: `mlflow://[NAME][@ALIAS, @VERSION or @TAG=VALUE]`."""

import logging
from collections.abc import Iterator
from pathlib import Path
from posixpath import dirname, join
from typing import Any

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from graphmill.engine.errors import ConfigError
from graphmill.jobs.stores.base import Entry, Readable
from graphmill.jobs.stores.mlflow.client import (
    OUTPUT_TAG,
    SOURCE_NAME_TAG,
    SOURCE_VERSION_TAG,
    Version,
    connect,
    errors,
    pages,
    ready_versions,
)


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
        name = path.partition("/")[0] or self._name
        with errors(self.location):
            versions = self._chosen(name).values()
        # In a whole registry, one version with unreadable files must not stop all the others.
        listings = self.each(self._files if name else self._files_or_warning, versions)
        return {
            file.removeprefix(self._folder).lstrip("/"): entry
            for listing in listings
            for file, entry in listing.items()
            if (f"/{file}".startswith(join("/", path, "")) if recursive else dirname(file) == path)
        }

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
            download = self._artifacts(version).download_artifacts(artifact, str(downloads))
        return Path(download).replace(path)

    def version_of(self, name: str) -> Version | None:
        """Find the version that the file `name` is taken from now."""
        model = join(self._folder, name).partition("/")[0]
        with errors(self.locate(name)):
            return self._chosen(model).get(model)

    def _chosen(self, name: str) -> dict[str, Version]:
        """Choose a version of the model `name`, or of each model. Ours are never chosen."""
        if self._name not in ("", name):
            return {}
        versions = ready_versions(self._client, name)
        key, is_tag, value = self._selector.partition("=")
        if is_tag or key == "latest":
            versions = [v for v in versions if not is_tag or v.tags.get(key) == value]
        elif key.isdecimal():
            versions = [v for v in versions if int(v.version) == int(key)]
        elif versions:
            aliased = self._aliased(name)
            versions = [self._source_of(v) for v in versions if (v.name, v.version) in aliased]
        return {v.name: v for v in versions if OUTPUT_TAG not in v.tags}  # the newest comes last

    def _aliased(self, name: str) -> set[tuple[str, str]]:
        client, alias = self._client, self._selector
        models = (
            [client.get_registered_model(name)] if name else pages(client.search_registered_models)
        )
        return {(m.name, str(m.aliases[alias])) for m in models if alias in m.aliases}

    def _source_of(self, version: Version) -> Version:
        """Once an alias has been moved to one of our results, it stands for that one's source."""
        if version.tags.get(SOURCE_NAME_TAG) != version.name:
            return version
        number = version.tags.get(SOURCE_VERSION_TAG)
        siblings = ready_versions(self._client, version.name)
        return next((sibling for sibling in siblings if sibling.version == number), version)

    def _files(self, version: Version) -> dict[str, Entry]:
        """List a version's files, or none unless it has just one .onnx file, at its top."""
        stamp = f"{version.version}-{version.creation_timestamp}"  # its files never change
        if (version.name, stamp) not in self._known_files:
            with errors(f"mlflow://{version.name}@{version.version}"):
                sizes = dict(_walk(self._artifacts(version)))
            graphs = [path for path in sizes if path.lower().endswith(".onnx")]
            is_onnx = len(graphs) == 1 and "/" not in graphs[0]
            self._known_files[version.name, stamp] = {
                f"{version.name}/{path}": Entry(size, stamp)
                for path, size in sizes.items()
                if is_onnx
            }
        return self._known_files[version.name, stamp]

    def _files_or_warning(self, version: Version) -> dict[str, Entry]:
        try:
            return self._files(version)
        except OSError as error:
            logging.getLogger(__name__).warning("%r is left out: %s", version.name, error)
            return {}

    def _artifacts(self, version: Version) -> Any:
        uri = self._client.get_model_version_download_uri(version.name, version.version)
        return get_artifact_repository(uri)


def _walk(artifacts: Any, folder: str | None = None) -> Iterator[tuple[str, int]]:
    for file in artifacts.list_artifacts(folder):
        if file.is_dir:
            yield from _walk(artifacts, file.path)
        else:
            yield file.path, file.file_size or 0
