"""Read pictures and sound through the model's preprocessor."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import Misfit, SampleFile
from graphmill.plugins.samples.processors import import_extra, load_processor

_CONFIGS = ("preprocessor_config.json", "processor_config.json")


def read_picture(file: SampleFile) -> Iterator[dict[str, Any]]:
    target = _signal_input(file, ranks=(4,))
    processor = load_processor(file, "AutoImageProcessor", _CONFIGS)
    images, operations = import_extra("PIL.Image"), import_extra("PIL.ImageOps")
    try:
        with images.open(file.path) as stored:
            # A camera saves a picture as its sensor saw it, with a note of which way is up.
            picture = operations.exif_transpose(stored).convert("RGB")
    except images.DecompressionBombError as error:
        raise ValueError(error) from None
    arrays = processor(picture, return_tensors="np")
    pixels = arrays["pixel_values"]
    if target.shape and target.shape[3] == pixels.shape[1] != target.shape[1]:
        pixels = pixels.transpose(0, 2, 3, 1)
    yield _named(file, arrays, target, pixels)


def read_sound(file: SampleFile) -> Iterator[dict[str, Any]]:
    target = _signal_input(file, ranks=(2, 3))
    extractor = load_processor(file, "AutoFeatureExtractor", _CONFIGS)
    soundfile, rate = import_extra("soundfile"), extractor.sampling_rate
    try:
        channels, stored_rate = soundfile.read(file.path, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from None
    if not len(channels):
        raise ValueError("it holds no sound")
    sound = import_extra("soxr").resample(channels.mean(axis=1), stored_rate, rate)
    has_mask = any(value.name == "attention_mask" for value in file.inputs)
    arrays = extractor(
        sound, sampling_rate=rate, return_attention_mask=has_mask, return_tensors="np"
    )
    yield _named(file, arrays, target, arrays[extractor.model_input_names[0]])


def _signal_input(file: SampleFile, ranks: tuple[int, ...]) -> ir.Value:
    """The input that takes the picture or the sound, whatever its name."""
    for value in file.inputs:
        has_rank = value.shape is None or len(value.shape) in ranks
        is_float = value.dtype and value.dtype.is_floating_point()
        if has_rank and is_float and not value.is_initializer() and "mask" not in str(value.name):
            return value
    raise Misfit(f"the model has no input for {file.path.name}")


def _named(
    file: SampleFile, arrays: Mapping[str, Any], target: ir.Value, signal: Any
) -> dict[str, Any]:
    """The model's inputs among `arrays`. A batch of a fixed size is filled with copies."""
    named = {name: arrays[name] for value in file.inputs if (name := str(value.name)) in arrays}
    rows = target.shape[0] if target.shape and isinstance(target.shape[0], int) else 1
    named[str(target.name)] = signal
    return {name: np.repeat(array, max(rows, 1), axis=0) for name, array in named.items()}
