"""Register results as new model versions: `mlflow-output://LABEL[@ALIAS]`."""

import hashlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from posixpath import basename, dirname
from typing import Any

from graphmill.engine.errors import ConfigError
from graphmill.engine.result import Result
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.stores.base import Entry, ModelRegistry
from graphmill.jobs.stores.mlflow.client import (
    OUTPUT_TAG,
    SOURCE_NAME_TAG,
    SOURCE_VERSION_TAG,
    Version,
    connect,
    errors,
    ignoring,
    ready_versions,
)
from graphmill.jobs.stores.mlflow.package import assemble
from graphmill.jobs.stores.mlflow.source import RegisteredModels

_EXPERIMENT = "graphmill"
_FILE_TAG = "graphmill.file"
_DIGEST_TAG = "graphmill.digest"


class NewVersions(ModelRegistry):
    """The versions that carry one label. Outputs with other labels do not see them."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        match = re.fullmatch(r"[\w-]+://([\w.-]+)(?:@([\w.-]+))?", location, re.ASCII)
        if not match:
            raise ConfigError(f"{location}: expected mlflow-output://LABEL[@ALIAS]")
        self._label, self._alias = match.groups()
        if re.fullmatch(r"latest|v\d+", self._alias or "", re.IGNORECASE):
            raise ConfigError(f"{location}: MLflow reserves the alias {self._alias}")
        self._client = connect(location)

    def list(self, folder: str = "", recursive: bool = True) -> dict[str, Entry]:
        return {
            name: self._entry(version)
            for name, version in self._newest().items()
            if (name.startswith(f"{folder}/".lstrip("/")) if recursive else dirname(name) == folder)
        }

    def stat(self, name: str) -> Entry | None:
        is_model = name.lower().endswith(".onnx")
        version = self._newest(registered_name(name)).get(name) if is_model else None
        return version and self._entry(version)

    def register(self, name: str, files: Mapping[str, Path], result: Result) -> None:
        model = registered_name(name)
        identity = {**_origin(result.source), _DIGEST_TAG: _digest(files)}
        version = self._newest(model).get(name)
        with errors(self.locate(name)):
            # An attempt that was cut off after this step, or a lost state, must not add a twin.
            if version is None or not identity.items() <= version.tags.items():
                tags = {OUTPUT_TAG: self._label, _FILE_TAG: name, **identity, **_figures(result)}
                version = self._add_version(name, files, tags)
            if self._alias:
                self._client.set_registered_model_alias(model, self._alias, version.version)

    def _newest(self, model: str = "") -> dict[str, Version]:
        """Find our newest version of each file, in one registered model or in all."""
        with errors(self.location):
            versions = ready_versions(self._client, model)
        ours = [
            (v.tags.get(_FILE_TAG, ""), v)
            for v in versions
            if v.tags.get(OUTPUT_TAG) == self._label
        ]
        # A version that was copied to another registered model keeps its tags, but is not ours.
        return {file: version for file, version in ours if registered_name(file) == version.name}

    def _entry(self, version: Version) -> Entry:
        # With the alias in the stamp, adding one to the job applies it to existing results too.
        stamp = f"{version.version}-{version.creation_timestamp}@{self._alias or ''}"
        size = version.tags.get("graphmill.bytes_after", "")
        return Entry(int(size) if size.isdecimal() else 0, stamp)

    def _add_version(self, name: str, files: Mapping[str, Path], tags: dict[str, str]) -> Version:
        """Upload the files as a run's artifacts, and only then make the version that names them."""
        client, model = self._client, registered_name(name)
        _find_or_create(model, client.get_registered_model, client.create_registered_model)
        experiment = _find_or_create(
            _EXPERIMENT, client.get_experiment_by_name, client.create_experiment
        ).experiment_id
        run = client.create_run(experiment, run_name=model, tags=tags).info
        try:
            with scratch_folder() as scratch:
                assemble(name, files, scratch / "model")
                client.log_artifacts(run.run_id, str(scratch / "model"), "model")
        except Exception:
            with suppress(Exception):
                client.set_terminated(run.run_id, "FAILED")
            raise
        client.set_terminated(run.run_id)
        return client.create_model_version(model, f"{run.artifact_uri}/model", run.run_id, tags)


def registered_name(name: str) -> str:
    """Name a file's registered model: `ranker/model.onnx` is `ranker`, `a/b.onnx` is `a.b`."""
    return name[: -len(".onnx")].removesuffix("/model").replace("/", ".").replace(":", "_")


def _find_or_create(name: str, find: Callable[[str], Any], create: Callable[[str], Any]) -> Any:
    """Look first, because we may lack the right to create. Another worker may be quicker."""
    with ignoring("RESOURCE_DOES_NOT_EXIST"):
        if found := find(name):
            return found
    with ignoring("RESOURCE_ALREADY_EXISTS"):
        create(name)
    return find(name)


def _origin(source: str) -> dict[str, str]:
    tags = {"graphmill.source": source}
    if source.startswith("mlflow://"):
        version = RegisteredModels(dirname(source)).version_of(basename(source))
        if version:
            tags |= {SOURCE_NAME_TAG: version.name, SOURCE_VERSION_TAG: str(version.version)}
    return tags


def _figures(result: Result) -> dict[str, str]:
    """The verdict and the savings, as tags."""
    counts = ("nodes_before", "nodes_after", "bytes_before", "bytes_after")
    figures = {key: getattr(result, key) for key in ("goal", "target", "published", *counts)}
    figures["verdict"] = "failed" if result.status == "failed" else result.verification
    if cost := result.cost:
        figures["peak_bytes_before"] = cost.peak_bytes_before
        figures["peak_bytes_after"] = cost.peak_bytes_after
        if timing := cost.timing:
            figures["cpu_seconds_before"] = f"{timing.before_s:.4g}"
            figures["cpu_seconds_after"] = f"{timing.after_s:.4g}"
            for key in ("speedup", "speedup_low", "speedup_high"):
                figures[key] = f"{getattr(timing, key):.2f}"
    return {f"graphmill.{key}": str(value) for key, value in figures.items() if value is not None}


def _digest(files: Mapping[str, Path]) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        with files[name].open("rb") as file:
            digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
