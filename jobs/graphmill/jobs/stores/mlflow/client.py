"""What the source and the output both ask of MLflow's server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlflow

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


def ready_versions(client: Any, name: str = "") -> list[Version]:
    """List the usable versions of the model `name`, or of all models, from oldest to newest."""
    # A filter cannot escape quotes, so for a name with one we fetch all and filter here.
    condition = f"name = '{name}'" if name and not set(name) & set("'\"\\") else None
    found = pages(client.search_model_versions, condition)
    ready = [v for v in found if v.status == "READY" and name in ("", v.name)]
    return sorted(ready, key=lambda version: int(version.version))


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
