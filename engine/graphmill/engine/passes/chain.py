"""Running the configured passes over one model."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import onnx_ir as ir

from graphmill.engine.errors import ConfigError, ModelError, unknown_name
from graphmill.engine.model.graphs import count_operators, sort_model, walk
from graphmill.engine.model.operators import NEWEST_OPSET
from graphmill.engine.passes.context import Context, Retries
from graphmill.engine.passes.phases import split_chain
from graphmill.engine.passes.prepare import finish, prepare
from graphmill.engine.passes.registry import Pass, Registry
from graphmill.engine.result import PassReport
from graphmill.engine.runtime.memory import rare_collections
from graphmill.engine.runtime.target import Target
from graphmill.engine.settings import Group, Options, Settings, parse_options


@dataclass(frozen=True)
class Stage:
    steps: tuple[tuple[Pass, Options], ...]
    max_rounds: int


@dataclass(frozen=True)
class Outcome:
    """The finished context, with the model and the files emitted, and a report for each pass."""

    context: Context
    reports: list[PassReport]


class PassFailed(ModelError):
    """A pass raised. Under `strict` this fails the model."""

    def __init__(self, name: str, error: Exception) -> None:
        self.name = name
        self.reason = " ".join(
            [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
        )
        super().__init__(f"pass {name} raised {self.reason}")


def plan_chain(settings: Settings, registry: Registry) -> list[Stage]:
    """Resolve every name and option in `settings`, or raise ConfigError."""
    rules = {rule.name for known in registry.passes.values() for rule in known.rules}
    for name in settings.skip:
        if name not in rules and name not in registry.passes:
            raise unknown_name("rule", name, [*rules, *registry.passes])
    if settings.opset and settings.opset > NEWEST_OPSET:
        raise ConfigError(f"opset {settings.opset} does not exist; the newest is {NEWEST_OPSET}")
    if unknown := [name for name in settings.gates if name not in registry.gates]:
        raise unknown_name("gate", unknown[0], registry.gates)
    Target.of(settings, registry)
    split_chain(settings, registry)  # which checks the order of the phases
    given = {
        name: parse_options((registry.gates.get(name) or registry.find(name)).options, values, name)
        for name, values in settings.options.items()
    }
    stages, seen = [], set[str]()
    for group in _groups(settings, registry):
        steps = []
        for step in (registry.find(name) for name in group.passes if name not in settings.skip):
            if missing := [need for need in step.needs if need not in seen]:
                raise ConfigError(f"pass {step.name} needs {missing[0]} earlier in the chain")
            seen.add(step.name)
            steps.append((step, given.get(step.name) or parse_options(step.options, {}, step.name)))
        stages.append(Stage(tuple(steps), group.max_rounds))
    return stages


def _groups(settings: Settings, registry: Registry) -> Iterator[Group]:
    def repeatable(stage: str | Group) -> bool:
        return isinstance(stage, str) and registry.find(stage).repeatable

    for together, stages in groupby(settings.chain, repeatable):
        if together:
            yield Group(passes=tuple(map(str, stages)))
        else:
            yield from (
                s if isinstance(s, Group) else Group(passes=(s,), max_rounds=1) for s in stages
            )


@rare_collections()
def run_chain(
    load: Callable[[], ir.Model],
    settings: Settings,
    registry: Registry,
    retries: Retries | None = None,
) -> Outcome:
    """Run the chain on the model that `load` gives.

    A pass that raises is rolled back by starting again without it, from a fresh `load()`:
    passes are deterministic, and this way a healthy run pays for no copy of the graph.
    """
    stages = plan_chain(settings, registry)
    errors: dict[str, str] = {}
    while True:
        model, notes = prepare(load, settings)
        ctx = Context(model, settings, registry, retries=retries or Retries())
        reports = {
            step.name: PassReport(name=step.name, error=errors.get(step.name))
            for stage in stages
            for step, _ in stage.steps
        }
        for report in list(reports.values())[:1]:
            report.warnings += notes
        try:
            for stage in stages:
                _run_stage(ctx, stage, reports)
        except PassFailed as failure:
            if settings.strict:
                raise
            errors[failure.name] = failure.reason
        else:
            finish(ctx.model, ctx.shapes)
            return Outcome(ctx, list(reports.values()))


def _run_stage(ctx: Context, stage: Stage, reports: dict[str, PassReport]) -> None:
    settled: set[int] = set()  # steps that have nothing to do until another edits the model
    for _ in range(stage.max_rounds):
        for index, (step, options) in enumerate(stage.steps):
            report = reports[step.name]
            if lost := [need for need in step.needs if reports[need].error]:
                report.error = f"needs {lost[0]}, which was rolled back"
            if index in settled:
                continue
            edited = not report.error and _run_pass(ctx, step, options, report)
            if edited:
                settled.clear()
            if step.rules or not edited:  # the rewriter reaches its own fixed point
                settled.add(index)
        if len(settled) == len(stage.steps):
            return
    if stage.max_rounds > 1:
        ctx.warn(f"the group still changed the model after {stage.max_rounds} rounds")


def _run_pass(ctx: Context, step: Pass, options: Options, report: PassReport) -> bool:
    """Run one pass and say whether it edited the model."""
    ctx._report = report
    edits, nodes = sum(report.rewrites.values()), count_operators(ctx.model).total()
    start = time.perf_counter()
    plans = [name for name in ctx.results if ctx.registry.find(name).phase == "plan"]
    planned = _connections(ctx.model) if plans and step.edits else None
    try:
        ctx.results[step.name] = step.run(ctx, options)
        if step.edits and not step.rules:  # edited by hand, so nothing kept order or facts
            sort_model(ctx.model)
            ctx._shapes = None
            ctx._ledger.adopt(ctx.model)
    except (ModelError, MemoryError):
        raise
    except Exception as error:
        raise PassFailed(step.name, error) from error
    if planned is not None and planned != _connections(ctx.model):
        remedy = f"{step.name} changed the graph that it planned for; put {plans[0]} after it"
        raise PassFailed(plans[0], ConfigError(remedy))
    report.seconds += time.perf_counter() - start
    report.nodes_removed += nodes - count_operators(ctx.model).total()
    return sum(report.rewrites.values()) > edits


def _connections(model: ir.Model) -> dict[ir.Node, tuple[ir.Value | None, ...]]:
    return {node: tuple(node.inputs) for node in walk(model.graph)}
