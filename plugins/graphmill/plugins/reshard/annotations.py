"""Layouts to and from ONNX's multi-device annotations.

A ShardingSpec lists the devices of each shard and has no mesh, so reading one finds a mesh that
fits. It has no partial sums either: their addends appear as copies, and the node's metadata
says how many different addends those copies are.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, pairwise
from math import prod

import onnx_ir as ir

from graphmill.engine import Context, ModelError, walk
from graphmill.plugins.reshard.layouts import MAX_DEVICES, MAX_RANK, Layout, LayoutError, Mesh
from graphmill.plugins.reshard.refine import cuts_of, is_chain, sizes_between

Factors = Sequence[Sequence[int | str | None]]
"""For each dimension of a tensor, the sizes of the layout's dimensions that are fused in it."""

SUMS_KEY = "graphmill.partial_sums"
SUMS_VERSION = 1


class Irregular(LayoutError):
    """The annotation is valid ONNX, but no layout on a mesh is equivalent to it."""


def to_spec(layout: Layout, value: ir.Value, factors: Factors | None = None) -> ir.ShardingSpec:
    """Write a layout as the annotation of `value`. Give `factors` if its shape is a finer view."""
    if factors is None:
        declared = layout.shape if value.shape is None else value.shape
        factors = [[dim if isinstance(dim, int) else dim.value] for dim in declared]
    if sum(map(len, factors)) != len(layout.shape):
        raise LayoutError(f"{layout} does not have the dimensions of {value.name}")
    counts, dims = iter(layout.counts), []
    for axis, sizes in enumerate(factors):
        parts = tuple(
            ir.SimpleShardedDim(size if isinstance(size, int) else ir.SymbolicDim(size), count)
            for size, count in zip(sizes, counts, strict=False)
        )
        if any(part.num_shards > 1 for part in parts):
            dims.append(ir.ShardedDim(axis, parts))
    mesh = layout.mesh
    holders: list[list[int]] = [[] for _ in range(mesh.count(layout.split_axes))]
    for device in sorted(mesh.devices, key=lambda device: mesh.index(device, layout.partial)):
        holders[mesh.index(device, layout.split_axes)].append(device)
    if len(holders) == mesh.size:
        return ir.ShardingSpec(value, tuple(group[0] for group in holders), (), tuple(dims))
    groups = tuple(ir.IndexToDeviceGroupMapEntry(~i, tuple(g)) for i, g in enumerate(holders))
    return ir.ShardingSpec(value, tuple(group.key for group in groups), groups, tuple(dims))


def from_spec(
    spec: ir.ShardingSpec,
    shape: Sequence[int | None],
    num_devices: int,
    dims: Mapping[str, int] | None = None,
    addends: int = 1,
) -> Layout:
    """Read an annotation as a layout, with a dimension for each part of a fused one.

    Raises LayoutError if it is invalid. A size of None is unknown: it is not checked, and the
    result has a placeholder for it.
    """
    parts: dict[int, Sequence[ir.SimpleShardedDim]] = {}
    for dim in spec.sharded_dims:
        if not -len(shape) <= dim.axis < len(shape):
            raise LayoutError(f"axis {dim.axis} is outside a tensor of rank {len(shape)}")
        if dim.axis % len(shape) in parts:
            raise LayoutError(f"axis {dim.axis} is sharded twice")
        if min((part.num_shards for part in dim.simple_shardings), default=0) < 1:
            raise LayoutError(f"axis {dim.axis} needs a num_shards of at least 1")
        parts[dim.axis % len(shape)] = dim.simple_shardings
    counts = [part.num_shards for listed in parts.values() for part in listed]
    mesh, splits = _fit_mesh(_holders(spec, prod(counts), num_devices), counts, addends)
    remaining = iter(splits)
    cut = {axis: list(islice(remaining, len(listed))) for axis, listed in parts.items()}
    view, view_splits = [], []
    for axis, size in enumerate(shape):
        view += _part_sizes(axis, size, parts.get(axis, [ir.SimpleShardedDim()]), dims or {})
        view_splits += cut.get(axis, [()])
    return Layout(mesh, tuple(view), tuple(view_splits), next(remaining))


def annotate(
    node: ir.Node,
    configuration: ir.ModelConfiguration,
    layouts: Mapping[ir.Value, Layout],
    factors: Mapping[ir.Value, Factors] | None = None,
) -> None:
    """Annotate a node with the layouts of its inputs and outputs, replacing any earlier ones."""
    specs = tuple(to_spec(it, value, (factors or {}).get(value)) for value, it in layouts.items())
    others = (old for old in node.device_configurations if old.configuration is not configuration)
    node.device_configurations = (*others, ir.NodeDeviceConfiguration(configuration, specs))
    addends = [
        layout.mesh.count(layout.partial) if value and (layout := layouts.get(value)) else 1
        for value in (*node.inputs, *node.outputs)
    ]
    sums = _read_sums(node) | {configuration.name: addends}
    node.metadata_props.pop(SUMS_KEY, None)
    if sums := {name: counts for name, counts in sums.items() if max(counts, default=1) > 1}:
        node.metadata_props[SUMS_KEY] = json.dumps({"version": SUMS_VERSION, "addends": sums})


def addends_of(node: ir.Node, configuration: str) -> dict[ir.Value | None, int]:
    """Read from the node's metadata how many partial sums each of its tensors is held as."""
    counts = _read_sums(node).get(configuration, [])
    return dict(zip((*node.inputs, *node.outputs), counts, strict=False))


def _read_sums(node: ir.Node) -> dict[str, list[int]]:
    if SUMS_KEY not in node.metadata_props:
        return {}
    try:
        stored = json.loads(node.metadata_props[SUMS_KEY])
        if stored["version"] == SUMS_VERSION:
            return {name: list(map(int, counts)) for name, counts in stored["addends"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        pass
    raise LayoutError(f"its {SUMS_KEY} metadata is not of version {SUMS_VERSION}")


def _holders(spec: ir.ShardingSpec, shards: int, num_devices: int) -> list[list[int]]:
    """List the devices that hold each shard."""
    if num_devices > MAX_DEVICES:
        raise LayoutError(f"{num_devices} devices are more than the limit of {MAX_DEVICES}")
    groups = {entry.key: list(entry.value) for entry in spec.index_to_device_group_map}
    if len(groups) < len(spec.index_to_device_group_map) or not all(groups.values()):
        raise LayoutError("a device group is empty or defined twice")
    holders = [groups.get(key, [key]) for key in spec.device]
    if not holders:
        if shards > num_devices:
            raise LayoutError(f"it has more shards than the {num_devices} devices")
        if num_devices % shards:
            raise Irregular(f"it names no devices for {shards} shards on {num_devices} devices")
        copies = num_devices // shards
        holders = [list(range(shard * copies, (shard + 1) * copies)) for shard in range(shards)]
    devices = [device for group in holders for device in group]
    if wrong := [device for device in devices if not 0 <= device < num_devices]:
        raise LayoutError(f"{wrong[0]} is neither a device group nor one of {num_devices} devices")
    if shards == 1:
        return [list(dict.fromkeys(devices))]
    if len(holders) != shards:
        raise LayoutError(f"it has {shards} shards but lists {len(holders)} devices or groups")
    if len(set(devices)) < len(devices):
        raise Irregular("a device holds several shards")
    if len(set(map(len, holders))) > 1:
        raise Irregular("its shards have different numbers of copies")
    return holders


def _fit_mesh(
    holders: list[list[int]], counts: list[int], addends: int
) -> tuple[Mesh, list[tuple[str, ...]]]:
    """Find a mesh for these holders, with the axes of each count and then those of the addends."""
    if addends < 1 or len(holders[0]) % addends:
        raise LayoutError(f"{len(holders[0])} devices cannot share {addends} addends equally")
    copies = len(holders[0]) // addends
    listed = [device for group in holders for device in group]
    number = {device: place // copies for place, device in enumerate(listed)}
    bounds = cuts_of(reversed([*counts, addends]))[::-1]
    devices = sorted(listed)
    axes = _row_major_axes([number[device] for device in devices], bounds)
    if axes is None:  # an order of the user's own
        devices = listed
        axes = [*zip([*counts, addends], bounds[1:], strict=True), (copies, 0)]
    named = {f"d{i}": axis for i, axis in enumerate(axis for axis in axes if axis[0] > 1)}
    by_weight = sorted(named, key=lambda name: -named[name][1])
    splits = [
        tuple(name for name in by_weight if low <= named[name][1] < high)
        for high, low in pairwise(bounds)
    ]
    return Mesh(tuple((name, size) for name, (size, _) in named.items()), tuple(devices)), splits


def _row_major_axes(numbers: list[int], bounds: list[int]) -> list[tuple[int, int]] | None:
    """Find mesh axes, as sizes and weights, that explain an order of devices.

    At each place of the mesh, the weighted coordinates must sum to its entry in `numbers`. Returns
    None if no axes do.
    """
    axes: list[tuple[int, int]] = []
    spelt = [0]
    while (stride := len(spelt)) < len(numbers):
        weight, size = numbers[stride], 2
        while stride * size < len(numbers) and numbers[stride * size] == weight * size:
            size += 1
        spelt = [step * weight + number for step in range(size) for number in spelt]
        cuts = {weight, weight * size, *(cut for cut in bounds if weight < cut < weight * size)}
        if not weight:
            axes.append((size, 0))
        elif is_chain([*cuts, *bounds]):
            axes += zip(sizes_between(cuts), sorted(cuts), strict=False)
        else:
            return None
    return axes[::-1] if spelt == numbers else None


def _part_sizes(
    axis: int, size: int | None, parts: Sequence[ir.SimpleShardedDim], dims: Mapping[str, int]
) -> list[int]:
    stated = [part.dim if isinstance(part.dim, int) else None for part in parts]
    if stated.count(None) > 1:
        names = [None if isinstance(part.dim, int) else part.dim.value for part in parts]
        stated = [dims.get(name or "", known) for name, known in zip(names, stated, strict=True)]
    known, unknown = prod(s for s in stated if s is not None), stated.count(None)
    if size is None:
        return [1 if s is None else s for s in stated]
    if size % known if unknown and known else size != known:
        text = " x ".join("?" if s is None else str(s) for s in stated)
        raise LayoutError(f"axis {axis} has size {size}, not {text}")
    if unknown > 1:
        raise Irregular(f"axis {axis} fuses several dimensions of unknown size")
    return [size // max(known, 1) if s is None else s for s in stated]


def validate(ctx: Context) -> None:
    """Raise ModelError at the first annotation that is invalid at every input size."""
    declared: dict[str, ir.ModelConfiguration] = {}
    for configuration in ctx.model.device_configurations:
        name, count = configuration.name, configuration.num_devices
        with blaming(f"device configuration {name!r}"):
            if name in declared:
                raise LayoutError("it is declared twice")
            if not 1 <= count <= MAX_DEVICES:
                raise LayoutError(f"num_devices is {count}; it must be from 1 to {MAX_DEVICES}")
            if (named := len(configuration.device_names)) not in (0, count):
                raise LayoutError(f"it names {named} devices but num_devices is {count}")
        declared[name] = configuration
    for body in (ctx.model.graph, *(function.graph for function in ctx.model.functions.values())):
        for node in walk(body):
            with blaming(label(node)):
                _check_node(ctx, node, declared)


def label(node: ir.Node) -> str:
    if node.name or not node.outputs:
        return f"{node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that gives {node.outputs[0].name!r}"


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        raise ModelError(f"reshard: {place}: {error}") from error


def _check_node(ctx: Context, node: ir.Node, declared: dict[str, ir.ModelConfiguration]) -> None:
    seen = set()
    for entry in node.device_configurations:
        name = entry.configuration.name if entry.configuration else ""
        if name not in declared:
            raise LayoutError(f"the model declares no device configuration {name!r}")
        if (entry.pipeline_stage or 0) < 0:
            raise LayoutError(f"pipeline stage {entry.pipeline_stage} is negative")
        addends = addends_of(node, name)
        for spec in entry.sharding_specs:
            value = spec.value
            if value is None or value not in (*node.inputs, *node.outputs):
                raise LayoutError(f"it shards {value and value.name!r}, not one of its tensors")
            if (name, value) in seen:
                raise LayoutError(f"it shards {value.name!r} twice")
            seen.add((name, value))
            shape = ctx.shapes.shape(value)
            sizes: list[int | None] = [None] * MAX_RANK
            if shape is not None:
                sizes = [size if isinstance(size, int) else None for size in shape]
            with blaming(f"{label(node)}, tensor {value.name!r}"), suppress(Irregular):
                from_spec(spec, sizes, declared[name].num_devices, {}, addends.get(value, 1))
