"""What the source and the output both ask of MLflow's server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlflow
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from graphmill.engine.errors import ConfigError
from graphmill.jobs.redaction import one_line

OUTPUT_TAG = "graphmill.output"
"""Marks the versions that we registered, and holds the label of their output."""
SOURCE_NAME_TAG = "graphmill.source_name"
SOURCE_VERSION_TAG = "graphmill.source_version"

Version = Any
"""MLflow's `ModelVersion`."""


def connect(location: str) -> Any:
    if not mlflow.is_tracking_uri_set():  # the client would make a database in the working folder
        raise ConfigError(f"{location}: set MLFLOW_TRACKING_URI to the address of the server")
    with errors(location):
        return mlflow.MlflowClient()


def versions_of(client: Any, name: str = "") -> list[Version]:
    """List the versions of the model `name`, or of all models, from oldest to newest.

    Their numbers are text from a server, and integers from a database that is opened directly.
    """
    # A filter cannot escape quotes, so for a name with one we fetch all and filter here.
    condition = f"name = '{name}'" if name and not set(name) & set("'\"\\") else None
    found = [v for v in pages(client.search_model_versions, condition) if name in ("", v.name)]
    return sorted(found, key=lambda version: int(version.version))


def artifacts_of(client: Any, version: Version) -> Any:
    uri = client.get_model_version_download_uri(version.name, version.version)
    return get_artifact_repository(uri)


def pages(search: Callable[..., Any], condition: str | None = None) -> Iterator[Any]:
    token = None
    while True:
        page = search(filter_string=condition, max_results=1000, page_token=token)
        yield from page
        if not (token := page.token):
            return


@contextmanager
def ignoring(error_code: str) -> Iterator[None]:
    try:
        yield
    except mlflow.MlflowException as error:
        if error.error_code != error_code:
            raise


@contextmanager
def errors(address: str) -> Iterator[None]:
    """Raise every fault as OSError. Those of MLflow and of its artifact stores share no base."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FileNotFoundError) or getattr(error, "errno", None):
            raise
        raise OSError(f"{address}: {one_line(str(error))}") from None
