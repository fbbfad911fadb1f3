"""Make a memory plan for a model at given sizes."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate

import onnx_ir as ir

from graphmill.engine import Effort, ModelError, Shapes, op_name, size_at, subgraphs
from graphmill.plugins.inplace.analysis import Analysis, Dataflow, analyse
from graphmill.plugins.inplace.options import Inplace
from graphmill.plugins.inplace.packing.problem import MAX_TOTAL_BYTES
from graphmill.plugins.inplace.packing.solve import Packing, pack
from graphmill.plugins.inplace.plan import Block, MemoryPlan, PlacedTensor, Sharing, Unplanned
from graphmill.plugins.inplace.schedule import low_peak_order

Value = ir.Value


class _Timeline:
    """The buffers and lifetimes of an analysis. A subgraph's steps lie within its node's."""

    def __init__(self, data: Dataflow, analysis: Analysis) -> None:
        self.data, self.analysis = data, analysis
        self.blocks: list[Block] = []
        self.block_of: dict[Value, int] = {}
        self.born: dict[Value, tuple[str, int]] = {}
        """Each activation's graph and first step."""
        self._now = -1
        self._lay_out(analysis)
        if sum(block.size for block in self.blocks) > MAX_TOTAL_BYTES:
            raise ModelError("at these sizes the activations take more than 2**60 bytes")
        change = [0] * (max(self._now, 0) + 2)
        for block in self.blocks:
            change[block.lower] += block.size
            change[block.upper] -= block.size
        live = list(accumulate(change))
        self.peak_bytes = max(live)
        self.peak_step = live.index(self.peak_bytes)

    def _lay_out(self, analysis: Analysis) -> None:
        path = analysis.flow.path
        for value in analysis.flow.inputs:
            self._add(value, path, None)
        for decision in analysis.decisions:
            self._now += 1
            step = decision.step
            for position, value in enumerate(step.node.outputs):
                shared = 0 if step.is_view and not position else decision.takes.get(position)
                if value.name:
                    self._add(value, path, None if shared is None else step.node.inputs[shared])
            for body in decision.bodies:
                self._lay_out(body)
            self._hold([*step.reads, *step.outputs])
        self._hold(list(analysis.kept))

    def _add(self, value: Value, path: str, shares: Value | None) -> None:
        now = max(self._now, 0)
        self.born[value] = (path, now)
        if shares in self.block_of:
            self.block_of[value] = self.block_of[shares]
        elif (size := self.data.size_bytes.get(value)) is not None:
            dtype, least = self.data.shapes.dtype(value), self.data.options.alignment
            alignment = max(least, dtype.bitwidth // 8 if dtype else 1)
            self.block_of[value] = len(self.blocks)
            size += -size % least
            self.blocks.append(Block(lower=now, upper=now + 1, size=size, alignment=alignment))

    def _hold(self, values: list[Value]) -> None:
        for value in values:
            if value in self.block_of:
                self.blocks[self.block_of[value]].upper = max(self._now, 0) + 1

    def pack(self, effort: Effort, capacity_bytes: int | None = None) -> Packing:
        buffers = [block.as_buffer(index) for index, block in enumerate(self.blocks)]
        return pack(buffers, effort, capacity_bytes)


def make_plan(model: ir.Model, shapes: Shapes, options: Inplace, effort: Effort) -> MemoryPlan:
    """Pack a few candidate plans and return the smallest.

    One is not enough, because a lower peak or more sharing can be harder to pack.
    """
    timelines = _timelines(model, shapes, options, effort.share(0.1))
    best = next(timelines)
    lowest_peak, packing = best.peak_bytes, best.pack(effort.share(0.6))
    if (
        options.budget is not None
        and packing.lower_bound_bytes <= options.budget < packing.arena_bytes
    ):
        packing = min(packing, best.pack(effort, options.budget), key=lambda p: p.arena_bytes)
    for other in timelines if packing.arena_bytes > lowest_peak else ():
        # With fewer views, more tensors can be of unknown size, which is no saving.
        is_rival = len(other.block_of) == len(best.block_of) and other.blocks != best.blocks
        if is_rival and other.peak_bytes < packing.arena_bytes:
            attempt = other.pack(effort.share(0.5))
            if attempt.arena_bytes < packing.arena_bytes:
                best, packing = other, attempt
    return _describe(model, best, packing)


def _timelines(
    model: ir.Model, shapes: Shapes, options: Inplace, effort: Effort
) -> Iterator[_Timeline]:
    data = Dataflow(model, shapes, options, sized=True)
    found = [_Timeline(data, analyse(data))]
    if options.order != "keep":
        found.append(_Timeline(data, analyse(data, partial(low_peak_order, data, effort))))
    yield from sorted(found, key=lambda timeline: timeline.peak_bytes)
    if options.policy == "last-use":
        data = Dataflow(model, shapes, options.model_copy(update={"policy": "single-use"}), True)
        yield _Timeline(data, analyse(data))


def sharing(analysis: Analysis) -> list[Sharing]:
    described = []
    for flow, decision in analysis.walk():
        node = decision.step.node
        inputs = [value.name or "" if value else "" for value in node.inputs]
        outputs = [value.name or "" for value in node.outputs]
        described.append(
            Sharing(
                graph=flow.path,
                node=decision.step.index,
                op=op_name(node),
                outputs=outputs,
                view_of=inputs[0] if decision.step.is_view else None,
                in_place={outputs[o]: inputs[i] for o, i in decision.takes.items()},
                refused={inputs[i]: reason for i, reason in sorted(decision.refused.items())},
            )
        )
    return described


def _describe(model: ir.Model, timeline: _Timeline, packing: Packing) -> MemoryPlan:
    data, options, peak = timeline.data, timeline.data.options, timeline.peak_step
    blocks = timeline.blocks
    for block, offset in zip(blocks, packing.offsets, strict=True):
        block.offset = offset
    unknowns = Unknowns(model, data.shapes, options.dims)
    tensors, unplanned = [], []
    at_peak: dict[int, str] = {}
    for value, (path, step) in timeline.born.items():
        name = value.name or ""
        dtype, shape = data.shapes.dtype(value), data.shapes.shape(value)
        sizes = [size for size in shape or () if isinstance(size, int)]
        has_shape = shape is not None and len(sizes) == len(shape)
        if (index := timeline.block_of.get(value)) is None:
            unplanned.append(Unplanned(graph=path, name=name, reason=unknowns.reason(value)))
            continue
        if not has_shape:  # a view: placed, but its readers may not be
            unknowns.reason(value)
        tensors.append(
            PlacedTensor(
                graph=path,
                name=name,
                dtype=dtype.name.lower() if dtype else "undefined",
                shape=sizes if has_shape else None,
                bytes=data.size_bytes[data.owner[value]],
                offset=blocks[index].offset,
                buffer=index,
            )
        )
        if step <= peak < blocks[index].upper:
            at_peak[index] = name
    return MemoryPlan(
        arena_bytes=packing.arena_bytes,
        lower_bound_bytes=packing.lower_bound_bytes,
        no_reuse_bytes=sum(t.bytes + -t.bytes % options.alignment for t in tensors),
        alignment=max((block.alignment for block in blocks), default=options.alignment),
        dims=unknowns.given,
        missing_dims=unknowns.missing,
        target=options.target,
        policy=options.policy,
        overwrite_inputs=options.overwrite_inputs,
        peak_step=peak,
        peak_tensors=[at_peak[i] for i in sorted(at_peak, key=lambda i: -blocks[i].size)],
        unplanned=unplanned,
        steps=sharing(timeline.analysis),
        tensors=tensors,
        buffers=blocks,
    )


class Unknowns:
    """Gives the reasons. Ask in running order, so that readers can inherit an input's reason."""

    def __init__(self, model: ir.Model, shapes: Shapes, dims: Mapping[str, int]) -> None:
        self._shapes = shapes
        self._reasons: dict[ir.Value, str] = {}
        self.given: dict[str, int] = {}
        self.missing: list[str] = []
        """The model's named dimensions that have no size."""
        for value in model.graph.inputs:
            for declared, dim in zip(value.shape or (), shapes.shape(value) or (), strict=False):
                name = None if isinstance(declared, int) else declared.value
                if name and name in dims and isinstance(dim, int):
                    self.given[name] = dim
                elif name and name not in self.missing and size_at(dim, {name: 1}) == 1:
                    self.missing.append(name)

    def reason(self, value: ir.Value) -> str:
        if value not in self._reasons:
            self._reasons[value] = self._find(value)
        return self._reasons[value]

    def _find(self, value: ir.Value) -> str:
        node, shape = value.producer(), self._shapes.shape(value)
        if self._shapes.dtype(value) is ir.DataType.STRING:
            return "it holds strings"
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            return "it is not a tensor"
        supposed = dict.fromkeys(self.missing, 1024)
        if shape and self.missing and all(size_at(dim, supposed) is not None for dim in shape):
            return f"no size was given for {', '.join(self.missing)}"
        if node is None:
            return f"the shape of the input {value.name!r} is not fixed or named"
        inherited = [self._reasons[v] for v in node.inputs if v and v in self._reasons]
        # A missing size alone would have been recognized above.
        if causes := [reason for reason in inherited if not reason.startswith("no size")]:
            return causes[0]
        origin = f"{value.name!r} ({op_name(node)})"
        if subgraphs(node):
            return f"the size of {origin} depends on the path taken through its subgraphs"
        if self.missing:
            return f"the size of {origin} depends on data, or on {', '.join(self.missing)}"
        if shape is None:
            return f"the shape of {origin} could not be inferred"
        return f"the size of {origin} depends on data"
