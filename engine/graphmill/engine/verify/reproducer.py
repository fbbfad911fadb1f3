"""Saving a small example of a fault: one segment before and after the edit, with inputs."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.submodel import submodel
from graphmill.engine.runtime.values import type_of
from graphmill.engine.verify.network import Network, NetworkStep
from graphmill.engine.verify.reference import Reference
from graphmill.engine.verify.segments import Segmenter

MAX_BYTES = 64 << 20
"""The weights of either model, and likewise the inputs."""


def reproducer(reference: Reference, before: Network, after: Network, value: str) -> bytes | None:
    """A zip of `before.onnx`, `after.onnx` and `inputs.npz`, if the fault lies in a small part.

    The part is cut out at values that have one name in the source, `before` and `after`.
    """
    pairs = {name: name for name in (*after.inputs, *after.outputs, *after.maker)}
    pairs = {n: n for n in pairs if n in before.maker or n in before.inputs or n in after.outputs}
    changed = Segmenter(before, after).find(pairs).changed
    cuts = before.varying & after.varying & reference.program.network.varying
    readers = [name for step in after.steps if value in step.reads for name in step.makes]
    output = next((n for n in (value, *readers, *changed) if n in changed and n in cuts), None)
    if reference.latest is None or output not in before.maker.keys() & after.maker:
        return None
    parts = [(network, network.needed([output], cuts)) for network in (before, after)]
    reads = (name for _, steps in parts for step in steps for name in step.reads)
    inputs = [name for name in dict.fromkeys(reads) if name in cuts and name != output]
    try:
        samples = [reference.latest, *reference.samples]
        values = [reference.values(sample, [*inputs, output]) for sample in samples]
        types = _types([*inputs, output], values)
    except RunError:
        return None
    arrays = {name: values[0][name] for name in inputs}
    sizes = [sum(t.nbytes for t in _weights(*part, cuts).values()) for part in parts]
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        return None
    if max(*sizes, sum(array.nbytes for array in arrays.values())) > MAX_BYTES:
        return None
    types[output].tensor_type.ClearField("shape")  # the two may disagree on it
    old, new = (_model(*part, cuts, types, output) for part in parts)
    archive = _zip({f"{name}.npy": _npy(array) for name, array in arrays.items()})
    return _zip({"before.onnx": old, "after.onnx": new, "inputs.npz": archive})


def _types(names: list[str], samples: Sequence[Mapping[str, Any]]) -> dict[str, onnx.TypeProto]:
    """The values' types. Dimensions that vary together between samples share a name."""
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


def _weights(
    network: Network, steps: list[NetworkStep], cuts: set[str]
) -> dict[str, ir.TensorProtocol]:
    reads = (name for step in steps for name in step.reads if name not in cuts)
    return {name: network.constants[name] for name in reads if name in network.constants}


def _model(
    network: Network,
    steps: list[NetworkStep],
    cuts: set[str],
    types: Mapping[str, onnx.TypeProto],
    output: str,
) -> bytes:
    inputs = {name: declared for name, declared in types.items() if name != output}
    sparse = {n: network.sparse[n] for step in steps for n in step.reads if n in network.sparse}
    model = submodel(
        (step.node for step in steps),
        inputs=inputs,
        constants={**_weights(network, steps, cuts), **sparse},
        outputs=[output],
        opsets=network.opsets,
        functions=network.model.functions,
    )
    model.graph.output[0].type.CopyFrom(types[output])
    for node in model.graph.node:
        node.output[:] = [f"{name} (unused)" if name in inputs else name for name in node.output]
    return bytes(model.SerializeToString())


def _npy(array: np.ndarray[Any, Any]) -> bytes:
    """Encode an array. Objects and ml_dtypes get a plain type, which reading a sample undoes."""
    plain = {"O": str, "V": np.float32}.get(array.dtype.kind, array.dtype)
    np.save(file := io.BytesIO(), array.astype(plain))
    return file.getvalue()


def _zip(members: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # dated 1980: same fault, same bytes
    return file.getvalue()
