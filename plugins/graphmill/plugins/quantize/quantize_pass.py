"""The pass from start to end: calibrate, measure, choose, confirm, edit and report."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from graphmill.engine import Answers, Context, Dataset, real_samples
from graphmill.plugins.quantize import record
from graphmill.plugins.quantize.find import Found, find_layers
from graphmill.plugins.quantize.layers import FIRST_INT8_OPSET, FLOAT, MICROSOFT, Allowed, Form
from graphmill.plugins.quantize.search import BudgetSearch
from graphmill.plugins.quantize.solver import solve
from graphmill.plugins.quantize.study import Study, study_layers
from graphmill.plugins.quantize.workbench import Workbench

_FIRST_BROADCASTING_OPSET = 7
_TUNING_S = 20.0


def run(ctx: Context, keep: Sequence[str], batch_independent: bool, repeat: str | None) -> None:
    found, opset = find_layers(ctx.model, keep), ctx.model.opset_imports.get("", 0)
    if found.layers and opset < FIRST_INT8_OPSET:
        ctx.warn(f"opset {opset} has no int8 operators; raise it with --opset 13")
    if not found.layers or opset < _FIRST_BROADCASTING_OPSET:
        _report(ctx, Found([], found.passed_over), [], [])
        return
    for_size = ctx.settings.goal == "size"
    allowed = Allowed(opset, ctx.target.allows(MICROSOFT), for_size, batch_independent)
    if "quantize" not in ctx.retries.memo:
        if (dataset := real_samples(ctx.model, ctx.settings)).shortage:
            ctx.warn(dataset.shortage)
            return
        bench = Workbench(ctx.model, ctx.target, dataset, keep)
        if repeat:
            _repeat(ctx, found, bench, allowed, repeat)
            return
        if (answers := _steady_answers(bench, dataset, ctx.settings.max_loss)) is None:
            why = "the model's outputs differ from run to run"
            _report(ctx, found, [FLOAT] * len(found.layers), [why] * len(found.layers))
            return
        study = study_layers(bench, answers, allowed)
        ctx.retries.memo["quantize"] = (
            study,
            BudgetSearch(bench, answers, study.problem, ctx.settings.max_loss),
        )
    study, search = ctx.retries.memo["quantize"]
    refusal = ctx.retries.refusals[-1] if ctx.retries.refusals else None
    forms = [offer.form for offer in search.next_choice(refusal, for_size)]
    ctx.retries.is_offered = True
    search.bench.apply(ctx.model, forms)
    ctx.emit(record.SUFFIX, record.write_record(study, search, forms))
    is_slow = bool(refusal and refusal.gate == "latency" and set(forms) == {FLOAT})
    _report(ctx, found, forms, _reasons(study, search.bench, is_slow))


def _steady_answers(bench: Workbench, dataset: Dataset, max_loss: float) -> Answers | None:
    """The float model's answers on the tuning samples, unless it does not repeat them itself."""
    answers = Answers(bench.model, run := bench.open(), dataset.tuning, _TUNING_S)
    return answers if max(answers.estimate_losses(run, 2)) <= max_loss else None


def _repeat(ctx: Context, found: Found, bench: Workbench, allowed: Allowed, path: str) -> None:
    offered = [
        [FLOAT, *(layer.forms(allowed) if bench.is_calibrated(index) else ())]
        for index, layer in enumerate(bench.layers)
    ]
    forms = record.read_forms(path, bench.layers, offered)
    bench.apply(ctx.model, forms)
    ctx.emit(record.SUFFIX, Path(path).read_bytes())
    _report(ctx, found, forms, ["the repeated choice left it"] * len(forms))


def _reasons(study: Study, bench: Workbench, is_slow: bool) -> list[str]:
    """For each layer, why it would be left in float."""
    reasons = []
    for index, offer in enumerate(solve(study.problem, allowance=1e6)):
        if not bench.is_calibrated(index):
            reasons.append("no sample reaches it with finite values")
        elif offer.form == FLOAT or is_slow:
            reasons.append("no other form measured better")
        else:
            reasons.append("the accuracy budget does not cover it")
    return reasons


def _report(ctx: Context, found: Found, forms: Sequence[Form], reasons: Sequence[str]) -> None:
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
    ctx.detail(title="Layers", summary=summary if rows else "no layer to quantize", layers=rows)
