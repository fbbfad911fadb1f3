"""Saving a model as a build does."""

from graphmill.engine.model.load import source_files
from graphmill.engine.model.publish import publish, staging
from graphmill.engine.model.save import write_model


def save_model(model, path):
    with staging(path) as folder:
        return publish(write_model(model, folder / path.name), folder, path, source_files(model))
