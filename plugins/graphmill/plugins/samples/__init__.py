"""Readers that turn text, tables, pictures and sound into a model's inputs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graphmill.engine import SampleFile, hookimpl
from graphmill.plugins.samples.media import read_picture, read_sound
from graphmill.plugins.samples.table import read_table
from graphmill.plugins.samples.text import read_text, takes_text


def _read_text_or_table(file: SampleFile) -> Iterable[Mapping[str, Any]]:
    return read_text(file) if takes_text(file) else read_table(file)


@hookimpl
def register_sample_readers() -> dict[str, Callable[[SampleFile], Iterable[Mapping[str, Any]]]]:
    return {
        ".txt": read_text,
        **dict.fromkeys([".csv", ".tsv", ".jsonl", ".ndjson"], _read_text_or_table),
        **dict.fromkeys([".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"], read_picture),
        **dict.fromkeys([".wav", ".flac", ".ogg", ".mp3"], read_sound),
    }
