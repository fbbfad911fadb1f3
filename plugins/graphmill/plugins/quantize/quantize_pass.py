"""The pass from start to end: calibrate, measure, choose, confirm, edit and report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphmill.engine import Answers, Context, unreached_nodes, walk
from graphmill.plugins.quantize import QuantizeOptions, record
from graphmill.plugins.quantize.find import Found, find_layers, layer_name
from graphmill.plugins.quantize.layers import (
    FIRST_INT8_OPSET,
    FIRST_PAIRS_OPSET,
    FLOAT,
    MICROSOFT,
    Allowed,
    Form,
)
from graphmill.plugins.quantize.search import BudgetSearch
from graphmill.plugins.quantize.solver import solve
from graphmill.plugins.quantize.study import MOST_SAMPLES_A_PROBE, Study, study_layers
from graphmill.plugins.quantize.workbench import Workbench

_FIRST_BROADCASTING_OPSET = 7
_TUNING_S = 20.0
_LEAST_GAIN_TO_TELL = 1.03


def run(ctx: Context, options: QuantizeOptions) -> None:
    found, opset = find_layers(ctx.model), ctx.model.opset_imports.get("", 0)
    if found.layers and opset < FIRST_INT8_OPSET:
        ctx.warn(f"opset {opset} has no int8 operators; raise it with --opset 13")
    elif found.layers and opset < FIRST_PAIRS_OPSET and ctx.target.runtime()[0] != "onnxruntime":
        ctx.warn(f"{ctx.target.name} computes in int8 only from opset 13; raise it with --opset 13")
    if not found.layers or opset < _FIRST_BROADCASTING_OPSET:
        _report(ctx, Found([], found.passed_over), [], [])
        return
    for_size = ctx.goal.size_price > ctx.goal.time_price
    allowed = Allowed(opset, ctx.target.allows(MICROSOFT), for_size, options.batch_independent)
    if "quantize" not in ctx.retries.memo:
        if ctx.samples.shortage:
            ctx.warn(ctx.samples.shortage)
            return
        bench = Workbench(ctx.model, ctx.target, ctx.samples, _nodes_to_leave(ctx, options.keep))
        if options.repeat:
            _repeat(ctx, bench, allowed, options.repeat)
            return
        if (prepared := _prepare_search(ctx, bench, allowed, options.remember)) is None:
            why = "the model's outputs differ from run to run"
            _report(ctx, bench.found, [FLOAT] * len(bench.layers), [why] * len(bench.layers))
            return
        ctx.retries.memo["quantize"] = bench, *prepared
    bench, study, search = ctx.retries.memo["quantize"]
    forms = search.next_choice(ctx.retries.refusals[-1] if ctx.retries.refusals else None)
    ctx.retries.is_offered = True
    bench.apply(ctx.model, forms)
    ctx.emit(record.SUFFIX, record.write_record(bench, study, search.steps, forms))
    advice = _gain_of_newer_runtime(ctx, study, search)
    _report(ctx, bench.found, forms, _reasons(bench, search), advice)


def _nodes_to_leave(ctx: Context, keep: Sequence[str]) -> dict[int, str]:
    """Why each of some nodes must stay as it is, by its place in the model."""
    nodes, unreached = [*walk(ctx.model.graph)], unreached_nodes(ctx.model, ctx.samples, ctx.target)
    kept = ctx.select("keep", keep, [layer_name(node) for node in nodes])
    return {
        place: "no held-out sample runs it" if node in unreached else "the option `keep` names it"
        for place, node in enumerate(nodes)
        if node in unreached or layer_name(node) in kept
    }


def _prepare_search(
    ctx: Context, bench: Workbench, allowed: Allowed, remembers: bool
) -> tuple[Study, BudgetSearch] | None:
    """None if the float model does not repeat its own answers."""
    tuning, max_loss = ctx.samples.tuning, ctx.settings.max_loss
    run, held_out = bench.load(), len(ctx.samples.held_out)
    answers = probing = Answers(bench.model, run, tuning, _TUNING_S, ctx.settings, held_out)
    if max(answers.estimate_losses(run, 2)) > max_loss:
        return None
    [request_s] = bench.request_seconds([run], fewest_rounds=1)
    if not bench.later_calls_matter:
        few = tuning[:MOST_SAMPLES_A_PROBE]
        probing = Answers(bench.model, run, replace(few, scripts=bench.shortened(few.scripts)))
    del run
    study = study_layers(bench, probing, allowed, remembers)
    other_s = max(request_s - study.problem.float_s, 0.0)
    priced = replace(
        study.problem,
        other_s=other_s,
        time_price=ctx.goal.time_price,
        size_price=ctx.goal.size_price,
    )

    def measure_loss(forms: Sequence[Form]) -> float:
        return max(answers.estimate_losses(bench.load(forms)))

    def measure_speedup(before: Sequence[Form], after: Sequence[Form]) -> float:
        runs = [bench.load(forms, "serving") for forms in (before, after)]
        before_s, after_s = bench.request_seconds(runs, fewest_rounds=8)
        return before_s / after_s

    problem = priced.only(lambda offer: ctx.target.allows(since=offer.form.since))
    search = BudgetSearch(problem, max_loss, allowed.for_size, measure_loss, measure_speedup)
    return replace(study, problem=priced), search


def _repeat(ctx: Context, bench: Workbench, allowed: Allowed, path: Path) -> None:
    offered = [
        [FLOAT, *(layer.forms(replace(allowed, for_size=True)) if bench.is_calibrated(i) else ())]
        for i, layer in enumerate(bench.layers)
    ]
    forms = record.read_forms(path, bench.layers, offered)
    for index, form in enumerate(forms):
        if not ctx.target.allows(since=form.since):
            forms[index] = replace(form, kernel="split", bits=8, block=0)
            ctx.warn(
                f"quantize.repeat: {form.bits}-bit blocks need --target onnxruntime=={form.since}, "
                f"so their layers take the form {str(forms[index].bare)!r}"
            )
    bench.apply(ctx.model, forms)
    ctx.samples.hold_out_tuning()  # nothing was searched, and more samples narrow the gate's bounds
    ctx.emit(record.SUFFIX, path.read_bytes())
    _report(ctx, bench.found, forms, ["the repeated choice left it"] * len(forms))


def _reasons(bench: Workbench, search: BudgetSearch) -> list[str]:
    """For each layer, why it would be left in float."""
    reasons = []
    for index, offer in enumerate(solve(search.problem, allowance=1e6)):
        if not bench.is_calibrated(index):
            reasons.append("too few samples reach it with finite values")
        elif offer.form == FLOAT or search.gains_no_time:
            reasons.append("no other form measured better")
        else:
            reasons.append("the accuracy budget does not cover it")
    return reasons


def _gain_of_newer_runtime(ctx: Context, study: Study, search: BudgetSearch) -> str:
    """What the forms that are too new for the target would gain, if that is worth telling."""
    versions = {offer.form.since for own in study.problem.offers for offer in own}
    newer = [version for version in versions if version and not ctx.target.allows(since=version)]
    if not newer or (gain := search.gain_from(study.problem)) < _LEAST_GAIN_TO_TELL:
        return ""
    better = "smaller" if search.for_size else "faster"
    return f"; an estimated {gain:.2f}x {better} with --target onnxruntime=={max(newer)}"


def _report(
    ctx: Context, found: Found, forms: Sequence[Form], reasons: Sequence[str], advice: str = ""
) -> None:
    rows = [
        {"layer": layer.name, "form": str(form), "why": why if form == FLOAT else ""}
        for layer, form, why in zip(found.layers, forms, reasons, strict=True)
    ]
    rows += [{"layer": k, "form": "unchanged", "why": v} for k, v in found.passed_over.items()]
    quantized = sum(form != FLOAT for form in forms)
    ctx.count("quantize", quantized)
    left = Counter(row["why"] for row in rows if row["why"])
    summary = f"{quantized} of {len(rows)} layers quantized"
    summary += "".join(f", {count} left because {why}" for why, count in left.most_common())
    summary = summary + advice if rows else "no layer to quantize"
    ctx.detail(title="Layers", summary=summary, layers=rows)
