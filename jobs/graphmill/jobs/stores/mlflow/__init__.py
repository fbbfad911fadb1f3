"""MLflow's model registry: its ONNX versions as a source, and new versions as an output."""

import os
from importlib.util import find_spec

from graphmill.engine.errors import ConfigError

if find_spec("mlflow") is None:
    raise ConfigError("MLflow addresses need its client: pip install 'graphmill[mlflow]'")

# The client reads these when it is imported. Otherwise it would report its use to MLflow's makers
# and print its progress over ours.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
