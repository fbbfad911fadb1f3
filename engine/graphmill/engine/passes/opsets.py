"""Raising a model's opset in place, without reading its weights."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine.errors import ModelError
from graphmill.engine.model.graphs import bodies, walk
from graphmill.engine.model.operators import OLDEST_OPSET, Signature, refers_to_caller, signature
from graphmill.engine.rewrite.editor import Ledger
from graphmill.engine.runtime.sessions import import_runtime, open_session
from graphmill.engine.shapes.inference import Shapes
from graphmill.engine.shapes.site import Site, Unknown, proved, static

REVIEWED_OPSET = 25
"""Up to here, every change of an operator's meaning is handled below."""


class _Upgrade:
    """Edits one node to bring it from `site.opset` to `opset`."""

    def __init__(self, site: Site, opset: int, ledger: Ledger) -> None:
        self.site, self.node, self.opset, self._ledger = site, site.node, opset, ledger

    def before(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=self.node.name and self._name(op_type))
        node.outputs[0].name = self._name("v")
        self.node.prepend(node)
        return node.outputs[0]

    def _name(self, stem: str) -> str:
        return self._ledger.fresh_name(stem)

    def set(self, name: str, value: Any) -> None:
        self.node.attributes[name] = ir.convenience.convert_attribute(name, value)

    def put(self, index: int, value: ir.Value | np.ndarray | None) -> None:
        if isinstance(value, np.ndarray):
            value = self.before("Constant", value=ir.Tensor(value))
        self.node.resize_inputs(max(index + 1, len(self.node.inputs)))
        self.node.replace_input_with(index, value)

    def like_input(self, number: float) -> np.ndarray:
        return np.array(number, proved(self.site.fact().dtype).numpy())


def _softmax(u: _Upgrade) -> None:
    """Before opset 13, Softmax, LogSoftmax and Hardmax worked on all axes from `axis` on."""
    node, axis, shape = u.node, u.site.attr("axis"), u.site.fact().shape
    u.set("axis", -1)
    if axis == -1 or (shape is not None and axis == len(shape) - 1):
        return
    (source,) = node.inputs
    flat = u.before(node.op_type, u.before("Flatten", source, axis=axis), axis=-1)
    node.op_type = "Reshape"
    node.attributes.clear()
    u.put(1, u.before("Shape", source))
    u.put(0, flat)
    if u.opset >= 14:
        u.set("allowzero", 1)


def _upsample(u: _Upgrade) -> None:
    if scales := u.node.attributes.pop("scales", None):
        u.put(1, np.array(scales.value, np.float32))
    u.node.op_type = "Resize"
    if u.opset >= 11:
        _resize(u, enlarges=True)


def _resize(u: _Upgrade, enlarges: bool = False) -> None:
    """Resize-10 takes the pixel below when it enlarges and the one above when it shrinks."""
    if u.site.attr("mode") == "nearest":
        scales = np.ones(1) if enlarges else u.site.array(1)
        if (scales < 1).any() and (scales > 1).any():
            raise Unknown
        u.set("nearest_mode", "ceil" if (scales < 1).any() else "floor")
    u.put(2, u.node.inputs[1])
    u.put(1, np.zeros(0, np.float32))
    u.set("coordinate_transformation_mode", "asymmetric")


def _clip(u: _Upgrade) -> None:
    for index, name in enumerate(("min", "max"), start=1):
        if name in u.node.attributes:
            u.put(index, u.like_input(u.node.attributes.pop(name).value))


def _pad(u: _Upgrade) -> None:
    if value := u.node.attributes.pop("value", None):
        u.put(2, u.like_input(value.value))


def _grid_sample(u: _Upgrade) -> None:
    u.set("mode", u.site.attr("mode").removeprefix("bi"))


def _group_normalization(u: _Upgrade) -> None:
    """Scale and bias went from one per group to one per channel."""
    (channels,) = static(u.site.shape()[1:2])
    group_of = np.arange(channels) // (channels // u.site.attr("num_groups"))
    for index in (1, 2):
        indices = u.before("Constant", value=ir.Tensor(group_of))
        u.put(index, u.before("Gather", u.node.inputs[index], indices))


def _split(u: _Upgrade) -> None:
    if "split" not in u.node.attributes and not u.site.has(1):
        u.set("num_outputs", len(u.node.outputs))


def _one_output(u: _Upgrade) -> None:
    if any(value.uses() or value.is_graph_output() for value in u.node.outputs[1:]):
        raise Unknown
    u.node.resize_outputs(1)


def _training_free(u: _Upgrade) -> None:
    if len(u.node.outputs) > 1:
        raise Unknown


def _refuse_mode(u: _Upgrade) -> None:
    if u.site.attr("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise Unknown


def _refuse(u: _Upgrade) -> None:
    raise Unknown


_CHANGES: dict[str, list[tuple[int, Callable[[_Upgrade], None]]]] = {
    "BatchNormalization": [(14, _training_free)],
    "Clip": [(11, _clip)],
    "DFT": [(20, lambda u: u.set("axis", u.site.attr("axis")))],
    "Dropout": [(10, _one_output), (12, _one_output)],
    "GridSample": [(20, _grid_sample)],
    "GroupNormalization": [(21, _group_normalization)],
    "Pad": [(11, _pad)],
    "Resize": [(11, _resize), (13, _refuse_mode)],
    "RoiAlign": [(16, lambda u: u.set("coordinate_transformation_mode", "output_half_pixel"))],
    "Scan": [(9, _refuse)],
    "Scatter": [(11, lambda u: setattr(u.node, "op_type", "ScatterElements"))],
    "Split": [(18, _split)],
    "Upsample": [(10, _upsample)],
    **{op: [(13, _softmax)] for op in ("Hardmax", "LogSoftmax", "Softmax")},
}
"""For each operator, the opsets that changed its meaning, and the edit that makes up for it."""


class OpsetBlocked(ModelError):
    """An operator keeps the model from going past the opset `limit`."""

    def __init__(self, reason: str, limit: int) -> None:
        super().__init__(reason)
        self.limit = limit


@cache
def _kernels() -> dict[str, list[range]]:
    """The versions at which onnxruntime implements each standard operator."""
    found: dict[str, list[range]] = {}
    for kernel in import_runtime().capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        if not kernel.domain and kernel.provider == "CPUExecutionProvider":
            first, last = kernel.version_range
            # An open range covers only the version of the operator that it was written for.
            last = last if last < 1000 else first
            found.setdefault(kernel.op_name, []).append(range(first, last + 1))
    return found


def _runs(known: Signature) -> bool:
    schema: Any = known.schema
    if any(schema.since_version in versions for versions in _kernels().get(schema.name, ())):
        return True
    return bool(schema.has_function or schema.has_context_dependent_function)


@cache
def _loads(opset: int) -> bool:
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    probe = onnx.parser.parse_model(f"{header} g (float x) => (float y) {{ y = Neg(x) }}")
    try:
        open_session(probe.SerializeToString())
    except Exception:  # its errors share no base class
        return False
    return True


def _move_attributes(u: _Upgrade, old: Signature, new: Signature) -> None:
    """Turn attributes that the new version lacks into inputs, or drop those at their default."""
    for name in [name for name in u.node.attributes if name not in new.defaults]:
        attr = u.node.attributes.pop(name)
        formal = "K" if name == "k" else name
        if formal in new.inputs and not attr.is_ref():
            is_float = attr.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS)
            value = [attr.value] if name == "k" else attr.value
            u.put(new.inputs.index(formal), np.array(value, np.float32 if is_float else np.int64))
        elif attr.is_ref() or attr.value != old.defaults.get(name):
            raise Unknown


def _upgrade(u: _Upgrade) -> None:
    site, node, old = u.site, u.node, u.site.signature
    if node.domain or old is None or site.opset is None:
        return  # not the standard's
    label = f"{node.op_type} node {node.name!r}"
    since = u.opset
    try:
        for since, change in _CHANGES.get(node.op_type, ()):
            if site.opset < since <= u.opset:
                if refers_to_caller(node):
                    raise Unknown
                change(u)
        new = signature("", node.op_type, u.opset) or old
        since = new.schema.since_version
        if since <= site.opset:
            return
        if since > REVIEWED_OPSET or new.schema.deprecated:
            raise Unknown
        if not new.accepts([site.fact().dtype] if site.has(0) else []):
            raise Unknown
        _move_attributes(u, old, new)
    except Unknown:
        raise OpsetBlocked(f"{label} has no equivalent in opset {since}", since - 1) from None
    if _runs(old) and not _runs(new):
        raise OpsetBlocked(f"onnxruntime cannot run {label} in opset {since}", since - 1)


def raise_opset(model: ir.Model, opset: int) -> None:
    """Bring the standard operators up to `opset`. A model that is there or beyond stays as it is.

    After OpsetBlocked the model is half raised, and must be loaded anew.
    """
    if opset > REVIEWED_OPSET and not _loads(opset):
        raise OpsetBlocked(f"onnxruntime does not load opset {opset}", opset - 1)
    shapes, ledger = Shapes(model), Ledger(model)
    for body in bodies(model):
        current = body.opset_imports.get("", opset)
        if current >= opset:
            continue
        if current < OLDEST_OPSET:
            raise OpsetBlocked(f"opsets before {OLDEST_OPSET} cannot be raised", current)
        for site in [shapes.infer(node, body.opset_imports) for node in walk(body)]:
            _upgrade(_Upgrade(site, opset, ledger))
        body.opset_imports[""] = opset
        needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
        model.ir_version = max(model.ir_version, needed)
