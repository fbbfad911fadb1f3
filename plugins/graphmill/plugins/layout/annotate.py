"""Writing a plan into the model, as ONNX's multi-device annotations."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from graphmill.plugins.layout.placement import WHOLE, Placement, Size
from graphmill.plugins.layout.plan import LayoutPlan
from graphmill.plugins.layout.program import Symbols
from graphmill.plugins.reshard.annotations import annotate

CONFIGURATION = "graphmill"
FIRST_IR_VERSION = 11


def annotate_model(plan: LayoutPlan) -> None:
    """Annotate the nodes that touch a split tensor. The others run whole on every device."""
    model = plan.program.model
    for old in [it for it in model.device_configurations if it.name == CONFIGURATION]:
        for node in model.graph:
            annotate(node, old, {})
        model.remove_device_configuration(old, cascade=True)
    model.ir_version = max(model.ir_version, FIRST_IR_VERSION)
    configuration = model.add_device_configuration(CONFIGURATION, num_devices=plan.mesh.size)
    split: set[ir.Value] = set()
    for op, strategy in plan.strategies.items():
        placements = dict(strategy.placements)
        if op.measures or not (strategy.ways or split.intersection(op.reads)):
            continue
        split.update(value for value in op.writes if placements[value] != WHOLE)
        if op.transposed and (weight := op.inputs[1]):
            turned, stored = op.transposed.outputs[0], placements.pop(weight)
            placements[turned] = Placement(tuple(replace(s, dim=1 - s.dim) for s in stored.splits))
            _annotate(plan, op.transposed, configuration, {weight: stored, **placements})
        _annotate(plan, op.node, configuration, placements)


def _annotate(
    plan: LayoutPlan,
    node: ir.Node,
    configuration: ir.ModelConfiguration,
    placements: Mapping[ir.Value, Placement],
) -> None:
    program, symbols, layouts, factors = plan.program, plan.program.symbols, {}, {}
    # Sizes at which no dynamic dimension is too short to be split.
    dims = {name: size * plan.mesh.size for name, size in program.dims.items()}
    for value in filter(None, (*node.inputs, *node.outputs)):
        if value not in placements or (shape := program.shapes.shape(value)) is None:
            continue
        views = placements[value].views(plan.mesh)
        layouts[value] = placements[value].layout(plan.mesh, program.sizes(value), dims)
        factors[value] = [
            [_stated(symbols, size) for size, _ in views.get(dim, [(symbols.size(length), None)])]
            for dim, length in enumerate(shape)
        ]
    annotate(node, configuration, layouts, factors)


def _stated(symbols: Symbols, size: Size) -> int | str | None:
    return symbols.declared.get(symbols.name(size) or "") if size.symbols else size.count
