"""The `reshard` pass: follow the layouts through a graph, and plan where a tensor has to move.

The plans go into `NAME.reshard.json`.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import onnx_ir as ir

from graphmill.engine import RESHAPES, Context, Shapes, op_name, subgraphs, tensor_bytes
from graphmill.plugins.reshard import Sharded
from graphmill.plugins.reshard.annotations import addends_of, blaming, from_spec, label, validate
from graphmill.plugins.reshard.layouts import Layout, LayoutError, Mesh
from graphmill.plugins.reshard.planner import plan_exchange, plan_transfer
from graphmill.plugins.reshard.refine import on_one_mesh, reshaped
from graphmill.plugins.reshard.steps import Plan

CARRIERS = RESHAPES | {"Identity", "Transpose"}
READS_NO_DATA = frozenset({"Shape", "Size", "Constant"})
VERSION = 1


@dataclass
class Transfer:
    value: ir.Value
    plan: Plan
    readers: list[ir.Node]
    """The nodes that read the moved tensor. Empty if only a graph output needs it."""


@dataclass
class Propagation:
    """Follows one device configuration through a model, at fixed input sizes."""

    ctx: Context
    configuration: ir.ModelConfiguration
    dims: Mapping[str, int]
    shapes: Shapes
    collectives_only: bool
    held: dict[ir.Value, Layout] = field(default_factory=dict)
    """Each tensor's layout where it is produced. Inputs and weights are loaded in any layout."""
    carried: list[ir.Value] = field(default_factory=list)
    transfers: dict[tuple[ir.Value, Layout], Transfer] = field(default_factory=dict)
    unplanned: dict[ir.Value, str] = field(default_factory=dict)
    """Tensors whose transfers are left out, and why."""

    def run(self) -> None:
        self._visit_graph(self.ctx.model.graph)
        for value in self.ctx.model.graph.outputs:
            if layout := self.held.get(value):
                self._move(value, layout, replace(layout, partial=()), None)

    def _visit_graph(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self._visit_graph(body)
                for value in body.outputs:
                    self._move(value, self.held.get(value), self._whole(value), node)
            with blaming(label(node)):
                self._visit(node)

    def _visit(self, node: ir.Node) -> None:
        stated = self._stated(node)
        carries = op_name(node) in CARRIERS
        for index, value in enumerate(node.inputs):
            if value is None or op_name(node) in READS_NO_DATA:
                continue
            if value in stated:
                self._move(value, self.held.get(value), stated[value], node)
            elif not stated and value in self.held and not (carries and index == 0):
                self._move(value, self.held[value], self._whole(value), node)
        if carries and (data := node.inputs[0]):
            self._carry(node, data, stated.get(data, self.held.get(data)), stated)
        for value in node.outputs:
            if value in stated:
                if layout := stated[value]:
                    self.held[value] = layout
            elif carries or op_name(node) == "Constant":
                continue
            elif stated:
                self.unplanned[value] = f"{label(node)} does not say how it leaves it"
            elif layout := self._whole(value):
                self.held[value] = layout

    def _carry(
        self,
        node: ir.Node,
        data: ir.Value,
        layout: Layout | None,
        stated: Mapping[ir.Value, Layout | None],
    ) -> None:
        result = node.outputs[0]
        before, after = self._sizes(data), self._sizes(result)
        if layout is None:
            return
        if before is None or after is None:
            if layout.split_axes or layout.partial:
                self.unplanned[result] = "its size is unknown"
            return
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm") or range(len(before))[::-1]
            view = reshaped(layout, before) or self._settle(data, layout, before, node)
            layout = _transposed(view, before, order)
        # Where the new shape cannot express the tiles, they stay as they are, and the reshape
        # becomes part of the next transfer.
        layout = reshaped(layout, after) or layout
        if result in stated:
            self._move(result, layout, stated[result], node)
        else:
            self.held[result] = layout
            self.carried.append(result)

    def _settle(
        self, value: ir.Value, layout: Layout, shape: tuple[int, ...], reader: ir.Node
    ) -> Layout:
        """Move the tensor to the nearest layout that cuts one dimension of its real shape."""
        choices = []
        for dim in range(len(shape)):
            splits = tuple(layout.split_axes if d == dim else () for d in range(len(shape)))
            choices.append(replace(layout, shape=shape, splits=splits))
        target = min(
            choices, key=lambda it: (not it.even, self._plan(layout, it).received_elements)
        )
        self._move(value, layout, target, reader)
        return target

    def _move(
        self, value: ir.Value, source: Layout | None, target: Layout | None, reader: ir.Node | None
    ) -> None:
        if source is None or target is None:
            return
        plan = self._plan(source, target)
        if plan.steps:
            transfer = self.transfers.setdefault((value, target), Transfer(value, plan, []))
            if reader is not None and reader not in transfer.readers:
                transfer.readers.append(reader)

    def _plan(self, source: Layout, target: Layout) -> Plan:
        if set(source.mesh.devices) != set(target.mesh.devices) and not target.partial:
            return plan_exchange(source, target)
        source, target = on_one_mesh(source, target)
        if self.collectives_only:
            with suppress(LayoutError):
                return plan_transfer(source, target, collectives_only=True)
        return plan_transfer(source, target)

    def _stated(self, node: ir.Node) -> dict[ir.Value, Layout | None]:
        """Read the layouts in a node's annotations. One that cannot be planned with is None."""
        stated: dict[ir.Value, Layout | None] = {}
        for entry in node.device_configurations:
            if entry.configuration and entry.configuration.name == self.configuration.name:
                addends = addends_of(node, self.configuration.name)
                for spec in entry.sharding_specs:
                    if value := spec.value:
                        stated[value] = self._layout(spec, value, addends.get(value, 1))
        return stated

    def _layout(self, spec: ir.ShardingSpec, value: ir.Value, addends: int) -> Layout | None:
        try:
            if (sizes := self._sizes(value)) is None:
                raise LayoutError("its size is unknown")
            return from_spec(spec, sizes, self.configuration.num_devices, self.dims, addends)
        except LayoutError as error:
            self.unplanned[value] = str(error)
            return None

    def _whole(self, value: ir.Value) -> Layout | None:
        sizes = self._sizes(value)
        mesh = Mesh((("d0", self.configuration.num_devices),))
        return None if sizes is None else Layout.replicated(mesh, sizes)

    def _sizes(self, value: ir.Value) -> tuple[int, ...] | None:
        shape = self.shapes.shape(value)
        sizes = tuple(size for size in shape or () if isinstance(size, int))
        return sizes if sizes == shape else None


def _transposed(view: Layout, shape: Sequence[int], order: Sequence[int]) -> Layout:
    """Permute the dimensions of `shape`, each of which is a run of the view's."""
    runs, end = [], 0
    for size in shape:
        start, end = end, min(end + 1, len(view.shape))
        while prod(view.shape[start:end]) != size:
            end += 1
        runs.append(range(start, end))
    dims = [*(dim for axis in order for dim in runs[axis]), *range(end, len(view.shape))]
    sizes, splits = tuple(view.shape[d] for d in dims), tuple(view.splits[d] for d in dims)
    return replace(view, shape=sizes, splits=splits)


def plan_model(ctx: Context, dims: Mapping[str, int], collectives_only: bool) -> None:
    validate(ctx)
    sharded = [result for result in ctx.results.values() if isinstance(result, Sharded)]
    given = {name: size for earlier in sharded for name, size in earlier.dims.items()} | {**dims}
    planned = [
        _plan_configuration(ctx, configuration, given, collectives_only)
        for configuration in ctx.model.device_configurations
    ]
    if planned:
        document = {"version": VERSION, "configurations": planned}
        ctx.emit(".reshard.json", json.dumps(document, indent=1) + "\n")
        costliest = max(planned, key=lambda entry: entry["received_bytes"])
        ctx.metric("reshard_received_bytes", costliest["received_bytes"])
        ctx.detail(
            title="Transfers",
            transfers=len(costliest["transfers"]),
            **{key: costliest[key] for key in ("dims", "received_elements", "received_bytes")},
        )
    elif not sharded:
        ctx.warn("the model has no multi-device annotations; put layout before reshard")
    for earlier in sharded:
        if earlier.when_checked:
            earlier.when_checked(ctx)


def _plan_configuration(
    ctx: Context,
    configuration: ir.ModelConfiguration,
    given: Mapping[str, int],
    collectives_only: bool,
) -> dict[str, Any]:
    dims = _input_dims(ctx, given, default=configuration.num_devices)
    found = Propagation(ctx, configuration, dims, ctx.shapes_at(dims), collectives_only)
    found.run()
    if found.unplanned:
        value, reason = next(iter(found.unplanned.items()))
        ctx.warn(
            f"transfers of {len(found.unplanned)} tensors are left out, "
            f"such as {value.name!r}: {reason}"
        )
    transfers = [_describe(found, transfer) for transfer in found.transfers.values()]
    return {
        "name": configuration.name,
        "devices": configuration.num_devices,
        "dims": dims,
        "received_elements": sum(transfer["received_elements"] for transfer in transfers),
        "received_bytes": sum(transfer["received_bytes"] for transfer in transfers),
        "transfers": transfers,
        "carried": {
            value.name: {"mesh": str(layout.mesh), "layout": str(layout)}
            for value in found.carried
            if (layout := found.held[value]).split_axes or layout.partial
        },
        "unplanned": {value.name: reason for value, reason in found.unplanned.items()},
    }


def _input_dims(ctx: Context, given: Mapping[str, int], default: int) -> dict[str, int]:
    declared = (dim for value in ctx.model.graph.inputs for dim in value.shape or ())
    names = sorted({dim.value for dim in declared if not isinstance(dim, int) and dim.value})
    if unused := [name for name in given if name not in names]:
        ctx.warn(f"no input has a dimension named {', '.join(unused)}")
    if assumed := [name for name in names if name not in given]:
        ctx.warn(f"planned for {', '.join(assumed)} = {default}; set reshard.dims.NAME to choose")
    return {name: given.get(name, default) for name in names}


def _describe(found: Propagation, transfer: Transfer) -> dict[str, Any]:
    dtype = found.shapes.dtype(transfer.value)
    return {
        "tensor": transfer.value.name,
        "readers": [node.name or label(node) for node in transfer.readers],
        **transfer.plan.to_json(),
        "received_bytes": tensor_bytes(dtype, transfer.plan.received_elements) or 0,
    }
