"""Load the tokenizer or preprocessor that lies beside a model, with transformers."""

import os
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from graphmill.engine import Misfit, SampleFile


def import_extra(module: str) -> Any:
    """Raises Misfit if it is not installed, since a model that stays exact needs no samples."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it warns that PyTorch is missing
    try:
        return import_module(module)
    except ImportError as error:
        raise Misfit(
            f"reading it takes {error.name}; run pip install 'graphmill[samples]' on every "
            "machine, and try again with --force"
        ) from None


def find_companion(file: SampleFile, patterns: Sequence[str]) -> Path | None:
    """A file beside the model, or above a folder such as `onnx` or `1` that holds only models."""
    if (folder := file.model_folder) is None:
        return None
    is_inner = folder.name == "onnx" or folder.name.isdigit()
    folders = [folder, folder.parent] if is_inner else [folder]
    return next((found for f in folders for p in patterns for found in sorted(f.glob(p))), None)


def load_processor(file: SampleFile, auto_class: str, patterns: Sequence[str]) -> Any:
    """What one of transformers' `Auto` classes makes of the files beside the model."""
    # Without its vocabulary, transformers would make a tokenizer that knows no word.
    if not (found := find_companion(file, patterns)):
        raise Misfit(f"reading {file.path.name} takes a {patterns[0]} beside the model")
    stamps = tuple(path.stat().st_mtime_ns for path in sorted(found.parent.glob("*.json")))
    if isinstance(processor := _load(auto_class, found, stamps), str):
        raise Misfit(processor)
    return processor


@lru_cache(maxsize=2)  # a folder of pictures is read file by file
def _load(auto_class: str, path: Path, stamps: tuple[int, ...]) -> Any:
    """The processor, or why there is none. No code from the folder is ever run."""
    loader = getattr(import_extra("transformers"), auto_class)
    try:
        return loader.from_pretrained(path.parent, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # the errors of transformers and tokenizers share no narrower base
        return f"{path.name} beside the model cannot be used: {' '.join(str(error).split())}"
