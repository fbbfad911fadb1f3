"""Our wire-format reader against protobuf's parser.

python -m tests.engine.model.wire_fuzzer -max_total_time=60    (needs atheris)
"""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from graphmill.engine import ModelError
from graphmill.engine.model import load, wire
from graphmill.engine.model.load import load_model
from tests.engine.model.saving import save_model
from tests.engine.model.test_round_trip import annotated, nested, sparse, zip_map

SHORT = np.arange(256, dtype=np.float32)


def seeds():
    """Small models with tensors just large enough to stay on disk, in each encoding."""
    for index, model in enumerate([nested(), nested(), annotated(), sparse(), zip_map()]):
        for tensor in tensors_in(model):
            if len(tensor.raw_data) > SHORT.nbytes:
                tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, 1, [256], SHORT, index % 2))
        yield model.SerializeToString()


def tensors_in(message):
    """Every tensor that the reader looks for, found by reflection rather than by its table."""
    for field, value in message.ListFields():
        if field.message_type and "sparse" not in field.name and field.name != "training_info":
            for item in value if field.is_repeated else [value]:
                yield from [item] if isinstance(item, onnx.TensorProto) else tensors_in(item)


def parsed(data):
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        return None


def check_reader(data):
    """Either the reader leaves the bytes to protobuf, or both read the same model."""
    expected = parsed(data)
    try:
        model = parsed(b"".join(wire.splice(io.BytesIO(data), len(data), load.placeholder)))
    except wire.Truncated:
        assert expected is None
        return
    except wire.WireError:
        return
    assert (model is None) == (expected is None)
    for tensor in tensors_in(model) if model else ():
        if span := load.payload_span(tensor):
            start, length, number = span
            tensor.ClearField("raw_data")
            header = wire._varint(number << 3 | 2) + wire._varint(length)
            tensor.MergeFromString(header + data[start : start + length])
    assert model is None or model.SerializeToString() == expected.SerializeToString()


def check_loader(data, folder):
    """Any bytes are refused in one line, or load and save."""
    (folder / "in.onnx").write_bytes(data)
    try:
        model = load_model(folder / "in.onnx")
    except ModelError as error:
        assert "\n" not in str(error)
    else:
        save_model(model, folder / "out.onnx")


def main():
    import atheris

    for module in (wire, load):
        for item in vars(module).values():
            if getattr(item, "__module__", "") == module.__name__ and hasattr(item, "__code__"):
                atheris.instrument_func(item)
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as scratch:
        for index, seed in enumerate(seeds()):
            Path(corpus, str(index)).write_bytes(seed)

        def check(data):
            check_reader(data)
            check_loader(data, Path(scratch))

        atheris.Setup([*sys.argv, "-max_len=8192", f"-artifact_prefix={scratch}-", corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
