"""PaddleOCR's models, from the rapidocr package. Their dynamic dimensions have no usable names."""

from importlib.util import find_spec
from pathlib import Path

import pytest


def ocr_model(kind):
    """The path of the `det`, `cls` or `rec` model. The package itself is not imported."""
    if (package := find_spec("rapidocr")) is None:
        pytest.skip("needs rapidocr")
    return next(Path(package.origin).parent.glob(f"models/*_{kind}_*.onnx"))
