"""The plugin that provides Graphmill's own stores. Each imports its client only when opened."""

from collections.abc import Callable, Mapping
from importlib import import_module

from graphmill.engine.passes.discovery import hookimpl
from graphmill.jobs.stores.base import Readable

Opener = Callable[[str], Readable]


@hookimpl
def register_stores() -> Mapping[str, Opener]:
    return {
        **dict.fromkeys(("s3", "s3a"), _lazy("s3", "S3Bucket")),
        "gs": _lazy("google", "GoogleBucket"),
        **dict.fromkeys(("az", "abfs", "abfss"), _lazy("bucket", "Bucket")),
        "hf": _lazy("hub", "Hub"),
        "mlflow": _lazy("mlflow.source", "RegisteredModels"),
        "mlflow-output": _lazy("mlflow.output", "NewVersions"),
    }


def _lazy(module: str, opener: str) -> Opener:
    return lambda location: getattr(import_module(f"{__package__}.{module}"), opener)(location)
