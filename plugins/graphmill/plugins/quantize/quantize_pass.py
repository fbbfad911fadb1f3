"""The pass from start to end: calibrate, measure, choose, confirm, edit and report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphmill.engine import Answers, Context, Remembered, architecture_key, unreached_nodes, walk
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
from graphmill.plugins.quantize.precedent import Precedent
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
        left = _nodes_to_leave(ctx, options.keep)
        bench = Workbench(ctx.model, ctx.target, ctx.samples, left)
        if options.repeat:
            _repeat(ctx, bench, allowed, options.repeat)
            return
        if (answers := _float_answers(ctx, bench)) is None:
            why = "the model's outputs differ from run to run"
            _report(ctx, bench.found, [FLOAT] * len(bench.layers), [why] * len(bench.layers))
            return
        wanted = allowed, left, ctx.goal, ctx.settings.max_loss, ctx.settings.metric
        architecture = architecture_key(ctx.model, ctx.samples.workloads)
        key = architecture, ctx.registry.versions, ctx.target.version, *wanted
        remembered = Remembered(Precedent, ctx.target, key)
        ctx.retries.memo["quantize"] = _Work(
            bench, answers, len(ctx.samples.tuning), allowed, remembered
        )
    work: _Work = ctx.retries.memo["quantize"]
    ctx.retries.is_offered = True
    if ctx.retries.refusals or not _follow_precedent(ctx, work):
        _search(ctx, work)


@dataclass
class _Work:
    """What lasts from one try to the next."""

    bench: Workbench
    answers: Answers
    tuning_count: int
    """How many of the `answers`, from the first, are for tuning samples."""
    allowed: Allowed
    remembered: Remembered[Precedent]
    searched: tuple[Study, BudgetSearch] | None = None

    def measure_loss(self, forms: Sequence[Form]) -> float:
        """The forms were fitted to the calibration samples, so those may only raise the loss."""
        run = self.bench.load(forms)
        counts = {min(self.tuning_count, len(self.answers)), len(self.answers)}
        return max(max(self.answers.estimate_losses(run, count)) for count in counts)


def _follow_precedent(ctx: Context, work: _Work) -> bool:
    earlier, bench = work.remembered.recall(), work.bench
    if not earlier or not earlier.is_on_offer(bench, work.allowed):
        return False
    if not earlier.accepts(work.measure_loss(earlier.forms), ctx.settings.max_loss):
        return False
    bench.apply(ctx.model, earlier.forms)
    ctx.emit(record.SUFFIX, record.write_record(bench, earlier.forms))
    note = "; the forms are those of an earlier model with this architecture"
    reasons = ["the earlier model kept it in float"] * len(bench.layers)
    _report(ctx, bench.found, earlier.forms, reasons, note + earlier.advice)
    return True


def _search(ctx: Context, work: _Work) -> None:
    refusal = ctx.retries.refusals[-1] if work.searched else None
    study, search = work.searched = work.searched or _prepare_search(ctx, work)
    forms, bench = search.next_choice(refusal), work.bench
    bench.apply(ctx.model, forms)
    ctx.emit(record.SUFFIX, record.write_record(bench, forms, study, search.steps))
    advice = _gain_of_newer_runtime(ctx, study, search)
    _report(ctx, bench.found, forms, _reasons(bench, search), advice)
    if refusal:  # a choice that a refusal made more careful would hold other models back
        work.remembered.forget()
    elif set(forms) != {FLOAT}:
        work.remembered.keep(Precedent(forms, search.offered_loss, advice))


def _nodes_to_leave(ctx: Context, keep: Sequence[str]) -> dict[int, str]:
    """Why each of some nodes must stay as it is, by its place in the model."""
    nodes, unreached = [*walk(ctx.model.graph)], unreached_nodes(ctx.model, ctx.samples, ctx.target)
    kept = ctx.select("keep", keep, [layer_name(node) for node in nodes])
    return {
        place: "no held-out sample runs it" if node in unreached else "the option `keep` names it"
        for place, node in enumerate(nodes)
        if node in unreached or layer_name(node) in kept
    }


def _float_answers(ctx: Context, bench: Workbench) -> Answers | None:
    """The answers that steer the search, or None if the float model does not repeat them.

    Most of a classifier's loss comes from its few uncertain requests, which the tuning samples may
    lack. So the calibration samples follow them, unless state gives each sample many answers.
    """
    run, held_out, samples = bench.load(), len(ctx.samples.held_out), ctx.samples.tuning
    if not ctx.samples.feedback:
        samples += ctx.samples.calibration
    answers = Answers(bench.model, run, samples, _TUNING_S, ctx.settings, held_out)
    return None if max(answers.estimate_losses(run, 2)) > ctx.settings.max_loss else answers


def _prepare_search(ctx: Context, work: _Work) -> tuple[Study, BudgetSearch]:
    bench, allowed, max_loss = work.bench, work.allowed, ctx.settings.max_loss
    run, probing = bench.load(), work.answers
    [request_s] = bench.request_seconds([run], fewest_rounds=1)
    if not bench.later_calls_matter:
        few = ctx.samples.tuning[:MOST_SAMPLES_A_PROBE]
        probing = Answers(bench.model, run, replace(few, scripts=bench.shortened(few.scripts)))
    del run
    study = study_layers(bench, probing, allowed)
    other_s = max(request_s - study.problem.float_s, 0.0)
    priced = replace(
        study.problem,
        other_s=other_s,
        time_price=ctx.goal.time_price,
        size_price=ctx.goal.size_price,
    )

    def measure_speedup(before: Sequence[Form], after: Sequence[Form]) -> float:
        runs = [bench.load(forms, "serving") for forms in (before, after)]
        before_s, after_s = bench.request_seconds(runs, fewest_rounds=8)
        return before_s / after_s

    problem = priced.only(lambda offer: ctx.target.allows(since=offer.form.since))
    search = BudgetSearch(problem, max_loss, allowed.for_size, work.measure_loss, measure_speedup)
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
