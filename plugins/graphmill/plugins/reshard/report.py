"""The `reshard` pass: check the annotations, plan the transfers and write `NAME.reshard.json`."""

import json
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from graphmill.engine import Context, tensor_bytes
from graphmill.plugins.reshard.propagate import Propagation, Transfer
from graphmill.plugins.reshard.sharded import Sharded
from graphmill.plugins.reshard.validate import label, validate

VERSION = 1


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
