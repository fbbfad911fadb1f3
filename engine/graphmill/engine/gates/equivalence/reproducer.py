"""A fault in small: one segment before and after the wrong edit, with inputs that show it."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine.gates.equivalence.check import Verifier
from graphmill.engine.gates.equivalence.segments import find_segments
from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.network import Network, Step
from graphmill.engine.runtime.tolerance import Tolerance
from graphmill.engine.runtime.values import type_of

MAX_BYTES = 64 << 20
"""The weights of either model, and likewise the inputs."""


def reproducer(verifier: Verifier, before: Network, after: Network, value: str) -> bytes | None:
    """A zip of `before.onnx`, `after.onnx` and `inputs.npz`, if the fault lies in a small part."""
    reference, witness = verifier.reference, verifier.witness
    segments = find_segments(before, after, Tolerance())
    cuts = segments.cuts & verifier.source.varying
    readers = [name for step in after.steps if value in step.reads for name in step.makes]
    candidates = [value, *readers, *segments.changed]
    output = next((n for n in candidates if n in segments.changed and n in cuts), None)
    if reference is None or witness is None or output not in before.maker.keys() & after.maker:
        return None
    parts = [(network, network.needed([output], cuts)) for network in (before, after)]
    reads = (name for _, steps in parts for step in steps for name in step.reads)
    inputs = [name for name in dict.fromkeys(reads) if name in cuts and name != output]
    try:
        for sample in reference.samples:
            reference.fill(sample, [*inputs, output])
        types = _types([*inputs, output], [sample.values for sample in reference.samples])
    except RunError:
        return None
    arrays = {name: witness.values[name] for name in inputs}
    sizes = [sum(t.nbytes for t in _weights(*part, cuts).values()) for part in parts]
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        return None
    if max(*sizes, sum(array.nbytes for array in arrays.values())) > MAX_BYTES:
        return None
    types[output].tensor_type.ClearField("shape")  # the two may disagree on it
    old, new = (_model(*part, cuts, types, output) for part in parts)
    samples = _zip({f"{name}.npy": _npy(array) for name, array in arrays.items()})
    return _zip({"before.onnx": old, "after.onnx": new, "inputs.npz": samples})


def _types(names: list[str], samples: Sequence[Mapping[str, Any]]) -> dict[str, onnx.TypeProto]:
    """Dimensions that vary between samples are named, alike where they vary alike."""
    types, symbols = {}, dict[tuple[int, ...], str]()
    for name in names:
        types[name] = type_of(samples[0][name])
        shapes = [getattr(sample[name], "shape", ()) for sample in samples]
        for dim, sizes in zip(
            types[name].tensor_type.shape.dim, zip(*shapes, strict=False), strict=False
        ):
            if len(set(sizes)) == 1:
                dim.dim_value = sizes[0]
            else:
                dim.dim_param = symbols.setdefault(sizes, f"d{len(symbols)}")
    return types


def _weights(network: Network, steps: list[Step], cuts: set[str]) -> dict[str, ir.TensorProtocol]:
    reads = (name for step in steps for name in step.reads if name not in cuts)
    return {name: network.constants[name] for name in reads if name in network.constants}


def _model(
    network: Network,
    steps: list[Step],
    cuts: set[str],
    types: Mapping[str, onnx.TypeProto],
    output: str,
) -> bytes:
    source = network.model
    model = onnx.ModelProto(
        ir_version=max(source.ir_version, 4),
        opset_import=source.opset_import,
        functions=source.functions,
    )
    graph = model.graph
    graph.name = "fault"
    for name, declared in types.items():
        (graph.output if name == output else graph.input).add(name=name, type=declared)
    for name, tensor in _weights(network, steps, cuts).items():
        ir.serde.serialize_tensor_into(graph.initializer.add(), tensor)
        graph.initializer[-1].name = name
    for step in steps:
        graph.node.append(step.node)
        fed = types.keys() - {output}
        graph.node[-1].output[:] = [f"{n} (unused)" if n in fed else n for n in step.makes]
    read = {name for step in steps for name in step.reads}
    graph.sparse_initializer.extend(s for name, s in network.sparse.items() if name in read)
    return bytes(model.SerializeToString())


def _npy(array: np.ndarray[Any, Any]) -> bytes:
    """numpy stores neither objects nor ml_dtypes; reading a sample casts them back."""
    plain = {"O": str, "V": np.float32}.get(array.dtype.kind, array.dtype)
    np.save(file := io.BytesIO(), array.astype(plain))
    return file.getvalue()


def _zip(members: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # dated 1980: same fault, same bytes
    return file.getvalue()
