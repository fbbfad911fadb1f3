"""Reading the shape that a model declares for an input or output."""

from collections.abc import Mapping

import onnx


def fixed_sizes(
    declared: onnx.TypeProto, dims: Mapping[str, int] | None = None
) -> list[int | None] | None:
    """A tensor's declared shape, with None for each dimension that may vary."""
    if not declared.tensor_type.HasField("shape"):
        return None
    return [
        d.dim_value
        if d.HasField("dim_value") and d.dim_value >= 0
        else (dims or {}).get(d.dim_param)
        for d in declared.tensor_type.shape.dim
    ]


def fits(
    declared: onnx.TypeProto, shape: tuple[int, ...], dims: Mapping[str, int] | None = None
) -> bool:
    if (sizes := fixed_sizes(declared, dims)) is None:
        return True
    return len(sizes) == len(shape) and all(
        a in (None, b) for a, b in zip(sizes, shape, strict=True)
    )
