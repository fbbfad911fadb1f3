"""Register results as new model versions: `mlflow-output://LABEL[@ALIAS]`."""

import hashlib
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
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
    artifacts_of,
    connect,
    errors,
    ignoring,
    versions_of,
)
from graphmill.jobs.stores.mlflow.package import assemble
from graphmill.jobs.stores.mlflow.source import RegisteredModels

_EXPERIMENT = "graphmill"
_FILE_TAG = "graphmill.file"
_DIGEST_TAG = "graphmill.digest"
_SOURCE_DIGEST_TAG = "graphmill.source_digest"
_ALIAS_TAG = "graphmill.alias."
_TIMINGS = ".quantize.json"
"""Holds measured times, which differ between two builds of the same model."""


class NewVersions(ModelRegistry):
    """The versions that carry one label. Outputs with other labels do not see them."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        match = re.fullmatch(r"[\w-]+://([\w.-]+)(?:@([\w.-]+))?", location, re.ASCII)
        if not match:
            raise ConfigError(f"{location}: expected mlflow-output://LABEL[@ALIAS]")
        self._label, self._alias = match.groups("")
        if re.fullmatch(r"latest|v\d+", self._alias, re.IGNORECASE):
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

    def fetch(self, name: str, scratch: Path) -> Path:
        """Download the result that was registered last, with the files beside it."""
        model = registered_name(name)
        if not (ours := [v for v in self._ours(model) if v.tags[_FILE_TAG] == name]):
            raise FileNotFoundError(f"{self.locate(name)} does not exist")
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        with errors(self.locate(name)):
            placed = self._client.get_registered_model(model).tags.get(_ALIAS_TAG + self._alias, "")
            current = [v for v in ours if placed.endswith(f" {_source_key(v.tags)}")] or ours
            artifacts = artifacts_of(self._client, current[-1])
            artifacts.download_artifacts("", str((scratch / name).parent))
        return scratch / name

    def register(self, name: str, files: Mapping[str, Path], result: Result) -> None:
        origin, digest = _origin(result), _digest(files)
        earlier = [v for v in self._ours(registered_name(name)) if v.tags[_FILE_TAG] == name]
        with errors(self.locate(name)):
            # A redo, or a source that has gone back to an earlier version, must not add a twin.
            # But without an alias, servers can only follow the newest version.
            candidates = earlier if self._alias else earlier[-1:]
            twins = (v for v in reversed(candidates) if v.tags.get(_DIGEST_TAG) == digest)
            version = next(filter(self._has_files, twins), None)
            if version is None:
                tags = {OUTPUT_TAG: self._label, _FILE_TAG: name, _DIGEST_TAG: digest}
                version = self._add_version(name, files, tags | origin | _figures(result))
            if self._alias:
                self._move_alias(version, origin, earlier)

    def _move_alias(
        self, version: Version, origin: Mapping[str, str], earlier: Sequence[Version]
    ) -> None:
        """Point the alias at `version`, unless someone has moved it since this source was new.

        A tag of the registered model says where we last put the alias, and for which source.
        """
        model, tag = self._client.get_registered_model(version.name), _ALIAS_TAG + self._alias
        source = _source_key(origin)
        placed, _, placed_for = model.tags.get(tag, "").partition(" ")
        if not placed and earlier and _SOURCE_DIGEST_TAG not in (last := earlier[-1]).tags:
            # Release 0.2 kept no such tag, and left the alias on its newest version.
            is_same = last.tags.get(SOURCE_VERSION_TAG) == origin.get(SOURCE_VERSION_TAG, "")
            placed, placed_for = str(last.version), source if is_same or last is version else ""
        now = str(model.aliases.get(self._alias, ""))
        if placed_for == source and now not in ("", placed, str(version.version)):
            message = "%s@%s stays on version %s, where it was moved, until its source changes"
            logging.getLogger(__name__).warning(message, model.name, self._alias, now)
        else:
            self._client.set_registered_model_alias(model.name, self._alias, version.version)
            placed = str(version.version)
        self._client.set_registered_model_tag(model.name, tag, f"{placed} {source}")

    def _ours(self, model: str) -> Sequence[Version]:
        """List our versions, of one registered model or of all, from oldest to newest."""
        with errors(self.location):
            versions = versions_of(self._client, model)
        # A version that was copied to another registered model keeps its tags, but is not ours.
        return [
            v
            for v in versions
            if v.status == "READY" and v.tags.get(OUTPUT_TAG) == self._label
            if registered_name(v.tags.get(_FILE_TAG, "")) == v.name
        ]

    def _newest(self, model: str = "") -> dict[str, Version]:
        return {version.tags[_FILE_TAG]: version for version in self._ours(model)}

    def _has_files(self, version: Version) -> bool:
        """`mlflow gc` removes the files of a deleted run, and leaves the version."""
        return bool(artifacts_of(self._client, version).list_artifacts())

    def _entry(self, version: Version) -> Entry:
        # With the alias in the stamp, adding one to the job applies it to existing results too.
        stamp = f"{version.version}-{version.creation_timestamp}@{self._alias}"
        size = version.tags.get("graphmill.bytes_after", "")
        return Entry(int(size) if size.isdecimal() else 0, stamp)

    def _add_version(self, name: str, files: Mapping[str, Path], tags: dict[str, str]) -> Version:
        """Upload the files as a run's artifacts, and only then make the version that names them."""
        client, model = self._client, registered_name(name)
        _find_or_create(model, client.get_registered_model, client.create_registered_model)
        run = client.create_run(self._experiment(), run_name=model, tags=tags).info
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

    def _experiment(self) -> str:
        """Return the id of our experiment. A deleted one keeps its name, so take the next."""
        find, create = self._client.get_experiment_by_name, self._client.create_experiment
        names = chain([_EXPERIMENT], (f"{_EXPERIMENT}-{number}" for number in count(2)))
        found = (_find_or_create(name, find, create) for name in names)
        return str(next(one for one in found if one.lifecycle_stage == "active").experiment_id)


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


def _origin(result: Result) -> dict[str, str]:
    source = result.source
    tags = {"graphmill.source": source, _SOURCE_DIGEST_TAG: result.source_digest or "unknown"}
    if source.startswith("mlflow://"):
        version = RegisteredModels(dirname(source)).version_of(basename(source))
        if version:
            tags |= {SOURCE_NAME_TAG: version.name, SOURCE_VERSION_TAG: str(version.version)}
    return tags


def _source_key(tags: Mapping[str, str]) -> str:
    return f"{tags.get(SOURCE_VERSION_TAG, '')}-{tags.get(_SOURCE_DIGEST_TAG, '')}"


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
    for name in sorted(name for name in files if not name.endswith(_TIMINGS)):
        with files[name].open("rb") as file:
            digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
