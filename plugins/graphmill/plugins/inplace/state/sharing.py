"""Decide which of a model's state can stay in one buffer, and rewrite its caches if asked to."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from graphmill.engine import (
    Context,
    ModelError,
    State,
    find_state,
    op_name,
    sample_inputs,
    subgraphs,
)
from graphmill.plugins.inplace.kernels import kernels_of
from graphmill.plugins.inplace.options import Inplace
from graphmill.plugins.inplace.state.attention import AttentionLayer, Unsuited, find_layer
from graphmill.plugins.inplace.state.genai import emit_genai_folder
from graphmill.plugins.inplace.state.record import METADATA_KEY, Alias, StateRecord
from graphmill.plugins.inplace.state.rewrite import CacheRewriter
from graphmill.plugins.inplace.state.safety import why_unsafe
from graphmill.plugins.inplace.state.trial import Feeds, StateTrial

_OPERATOR = "com.microsoft.GroupQueryAttention"
_FIRST_VERSION, _FIRST_OPSET = "1.22", 13


def share_state(ctx: Context, options: Inplace) -> list[Alias]:
    """Record in the model's metadata which outputs may take their input's buffer."""
    ctx.model.metadata_props.pop(METADATA_KEY, None)
    if not (found := _find_state(ctx, options)):
        if options.cache:
            ctx.warn("the model has no cache that is fed back, so inplace.cache does nothing")
        return []
    (state, sample, grows), before = found, ctx.model.clone()
    inputs = {str(value.name): value for value in ctx.model.graph.inputs}
    outputs = {str(value.name): value for value in ctx.model.graph.outputs}
    caches = {inputs[name]: outputs[to] for name, to in state.links.items() if name in grows}
    masks = [n for n in sample if "mask" in n and "encoder" not in n and sample[n].ndim == 2]
    record = StateRecord(aliases=[], max_tokens=options.cache, tokens=state.tokens)
    record.mask = masks[0] if masks and state.tokens else None
    refusals = _share_caches(ctx, record, caches, inputs)
    for name, to in state.links.items():
        if name in grows:
            record.aliases.append(Alias(input=name, output=to, kind="growing"))
            record.aliases[-1].refused = refusals.get(inputs[name])
        else:
            why = why_unsafe(inputs[name], outputs[to], kernels_of(options))
            record.aliases.append(Alias(input=name, output=to, kind="fixed", refused=why))
    if any(not alias.refused for alias in record.aliases):
        record = _tried(ctx, StateTrial(before, ctx.model, record, sample, ctx.target))
    if options.cache and (why := next(iter(refusals.values()), None)):
        ctx.warn(f"{len(refusals)} of {len(caches)} caches are still copied, because {why}")
    ctx.model.metadata_props[METADATA_KEY] = record.model_dump_json(exclude_none=True)
    if options.genai:
        emit_genai_folder(ctx, record)
    return record.aliases


def _find_state(ctx: Context, options: Inplace) -> tuple[State, Feeds, set[str]] | None:
    """The model's state, inputs on which it runs, and the inputs whose state grows."""
    graph, given = ctx.model.graph, ctx.settings.feedback
    if not (given or options.cache) and min(len(graph.inputs), len(graph.outputs)) < 2:
        return None
    if (sample := ctx.samples.typical or sample_inputs(ctx.model, ctx.settings)) is None:
        return None
    try:
        outputs = ctx.target.load(ctx.model)(sample)
    except Exception as error:  # onnxruntime's errors share no narrower base
        ctx.warn(f"no state was looked for, as the model does not run: {str(error)[:200]}")
        return None
    if not (state := find_state(sample, outputs, ctx.model, given)).links:
        return None
    grows = {name for name, to in state.links.items() if sample[name].shape != outputs[to].shape}
    return state, sample, grows


def _share_caches(
    ctx: Context,
    record: StateRecord,
    caches: Mapping[ir.Value, ir.Value],
    inputs: Mapping[str, ir.Value],
) -> dict[ir.Value, str]:
    """Rewrite the layers that can be, and say of each other cache why it is copied."""
    if not (record.tokens and record.mask):
        return dict.fromkeys(caches, "no attention mask tells how much of a buffer is filled")
    rewriter = CacheRewriter(ctx.model, ctx.shapes, inputs[record.tokens], inputs[record.mask])
    layers, refusals = dict[ir.Value, AttentionLayer](), {}
    for past in (past for past in caches if past not in layers):
        try:
            if not _is_in_place(past, caches[past]):
                rewriter.check(layer := find_layer(past, caches, ctx.shapes))
                layers |= dict.fromkeys(layer.pasts, layer)
        except Unsuited as obstacle:
            refusals[past] = str(obstacle)
    if not record.max_tokens:
        return dict.fromkeys(caches, "inplace.cache is not set") | refusals
    if why := _why_no_operator(ctx):
        return refusals | dict.fromkeys(layers, why)
    if layers:
        distinct = [layer for past, layer in layers.items() if past is layer.pasts[0]]
        rewriter.rewrite(distinct)
        ctx.count("cache-in-place", len(distinct))
    return refusals


def _is_in_place(past: ir.Value, present: ir.Value) -> bool:
    """Whether onnxruntime's own operator extends the cache already, perhaps inside our If."""
    node = present.producer()
    if node and op_name(node) == "If":
        ends = (branch.outputs[present.index() or 0] for branch in subgraphs(node))
        return any(str(end.name).startswith("cache/") and _is_in_place(past, end) for end in ends)
    return bool(node and op_name(node) == _OPERATOR and past in node.inputs[3:5])


def _why_no_operator(ctx: Context) -> str | None:
    """The option asks for onnxruntime's operator, unless the user has named a target without it."""
    name, _, version = (ctx.settings.target or "onnxruntime").partition("==")
    if name != "onnxruntime" or (version and not ctx.target.allows(since=_FIRST_VERSION)):
        return f"the target {ctx.settings.target} is not onnxruntime {_FIRST_VERSION} or newer"
    if ctx.model.opset_imports.get("", 0) < _FIRST_OPSET:
        return f"the opset is too old; raise it with --opset {_FIRST_OPSET}"
    return None


def _tried(ctx: Context, trial: StateTrial) -> StateRecord:
    """The record, less any fixed state that fails in use. A cache that does fails the model."""
    ctx.model.graph.sort()
    record = trial.record
    if (why := trial.difference()) and any(alias.kind == "fixed" for alias in record.aliases):
        record = record.unshared("fixed", why)
        why = (trial := replace(trial, record=record)).difference()
    if why:
        raise ModelError(f"inplace: {why}")
    if any(alias.kind == "growing" and not alias.refused for alias in record.aliases):
        ctx.detail(token_costs=list(trial.costs()))
    return record
