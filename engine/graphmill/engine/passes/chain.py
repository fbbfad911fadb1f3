"""Running the configured passes over one model."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import onnx_ir as ir

from graphmill.engine.errors import ConfigError, ModelError, unknown_name
from graphmill.engine.model.graphs import count_operators, sort_model, walk
from graphmill.engine.model.operators import NEWEST_OPSET
from graphmill.engine.passes.context import Context, Retries
from graphmill.engine.passes.prepare import finish, prepare
from graphmill.engine.passes.registry import Pass, Registry
from graphmill.engine.progress import progress_of
from graphmill.engine.result import PassReport
from graphmill.engine.runtime.memory import rare_collections
from graphmill.engine.runtime.releases import model_needs
from graphmill.engine.runtime.target import Target
from graphmill.engine.settings import (
    PHASES,
    Group,
    Options,
    Phase,
    Settings,
    parse_options,
    stage_names,
)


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


@dataclass(frozen=True)
class Chain:
    """Passes in order with their options: those of one phase, or all of them."""

    settings: Settings
    registry: Registry
    stages: Sequence[Stage]
    phase: Phase = "exact"
    left_out: frozenset[str] = frozenset()
    """Rules that verification has taken out, beside those that the user skips."""

    @property
    def target(self) -> Target:
        return Target.of(self.settings, self.registry)

    @property
    def passes(self) -> list[Pass]:
        return [step for stage in self.stages for step, _ in stage.steps]

    def without(self, *names: str) -> "Chain":
        """The chain without these rules or passes, and without the passes that need those."""
        lost = set(names)
        for step in self.passes:
            lost |= {step.name} if lost.intersection(step.needs) else set()
        stages = [
            replace(stage, steps=tuple(pair for pair in stage.steps if pair[0].name not in lost))
            for stage in self.stages
        ]
        return replace(self, stages=stages, left_out=self.left_out | lost)

    @rare_collections()
    def run(self, load: Callable[[], ir.Model], retries: Retries | None = None) -> Outcome:
        """Run the passes on the model that `load` gives.

        A pass that raises is rolled back by starting again without it, from a fresh `load()`:
        passes are deterministic, and this way a healthy run pays for no copy of the graph.
        """
        # The user's edits to the interface and the opset are made once, in the first phase.
        edits = self.settings if self.phase == "exact" else Settings()
        errors: dict[str, str] = {}
        while True:
            model, notes = prepare(load, edits)
            ctx = Context(model, self.settings, self.registry, retries=retries or Retries())
            ctx._left_out, ctx._source_needs = self.left_out, model_needs(model, ctx.shapes)
            if not all(step.rules for step in self.passes[:1]):  # it may edit before using shapes
                ctx._shapes = None
            reports = {
                s.name: PassReport(name=s.name, error=errors.get(s.name)) for s in self.passes
            }
            for report in list(reports.values())[:1]:
                report.warnings += notes
            try:
                for stage in self.stages:
                    _run_stage(ctx, stage, reports)
            except PassFailed as failure:
                if self.settings.strict:
                    raise
                errors[failure.name] = failure.reason
            else:
                finish(ctx.model, ctx.shapes)
                return Outcome(ctx, list(reports.values()))


def run_chain(load: Callable[[], ir.Model], settings: Settings, registry: Registry) -> Outcome:
    """Run the whole chain of `settings` in memory, with no gate between its phases."""
    return Chain(settings, registry, plan_chain(settings, registry)).run(load)


def plan_chain(settings: Settings, registry: Registry) -> list[Stage]:
    """The stages of all phases, in order."""
    return [stage for chain in split_chain(settings, registry) for stage in chain.stages]


def is_lossy(settings: Settings, registry: Registry) -> bool:
    """Whether these settings may spend the accuracy budget."""
    return any(chain.phase == "lossy" for chain in split_chain(settings, registry))


def split_chain(settings: Settings, registry: Registry) -> list[Chain]:
    """Resolve every name and option in `settings`, or raise ConfigError.

    There is a chain for each phase. The exact one always comes first, though it may be empty.
    """
    rules = {rule.name for known in registry.passes.values() for rule in known.rules}
    for name in settings.skip:
        if name not in rules and name not in registry.passes:
            raise unknown_name("rule", name, [*rules, *registry.passes])
    if settings.opset and settings.opset > NEWEST_OPSET:
        raise ConfigError(f"opset {settings.opset} does not exist; the newest is {NEWEST_OPSET}")
    if unknown := [name for name in settings.gates if name not in registry.gates]:
        raise unknown_name("gate", unknown[0], registry.gates)
    Target.of(settings, registry)
    given = {
        name: parse_options((registry.gates.get(name) or registry.find(name)).options, values, name)
        for name, values in settings.options.items()
    }
    named = {*settings.skip, *(name for entry in settings.chain for name in stage_names(entry))}
    joining = [name for name, options in given.items() if options.joins_chain and name not in named]
    seen = set[str]()

    def stage(group: Group) -> Stage:
        steps = []
        for step in (registry.find(name) for name in group.passes if name not in settings.skip):
            if missing := [need for need in step.needs if need not in seen]:
                raise ConfigError(f"pass {step.name} needs {missing[0]} earlier in the chain")
            seen.add(step.name)
            steps.append((step, given.get(step.name) or parse_options(step.options, {}, step.name)))
        return Stage(tuple(steps), group.max_rounds)

    phases = _by_phase([*settings.chain, *joining], settings, registry)
    # If no gate chooses a model for the plan and the plan rewrites nothing, both share one phase.
    is_plain = not (settings.gates or any(options.joins_chain for options in given.values()))
    if [*phases] == ["exact", "plan"] and settings.goal == "exact" and is_plain:
        phases["exact"] += phases.pop("plan")
    chains = [
        Chain(settings, registry, [*map(stage, _groups(entries, registry))], phase)
        for phase, entries in phases.items()
    ]
    return [chain for chain in chains if chain.phase != "lossy" or settings.max_loss]


def _by_phase(
    chain: Sequence[str | Group], settings: Settings, registry: Registry
) -> dict[Phase, list[str | Group]]:
    entries: dict[Phase, list[str | Group]] = {"exact": []}
    current: Phase = "exact"
    by_entry = [
        [registry.find(name) for name in stage_names(entry) if name not in settings.skip]
        for entry in chain
    ]
    for at, (entry, steps) in enumerate(zip(chain, by_entry, strict=True)):
        if current != "exact" and not any(step.edits for rest in by_entry[at:] for step in rest):
            current = "plan"  # analyses at the end describe the model that is published
        # Exact passes and analyses may stand anywhere, and join the phase before them.
        for step in (step for step in steps if step.phase != "exact"):
            if PHASES.index(step.phase) < PHASES.index(current):
                raise ConfigError(
                    f"pass {step.name} belongs to the {step.phase} phase, "
                    f"so it must come before the passes of the {current} phase"
                )
            current = step.phase
        entries.setdefault(current, []).append(entry)
    return entries


def _groups(entries: Sequence[str | Group], registry: Registry) -> Iterator[Group]:
    def repeatable(stage: str | Group) -> bool:
        return isinstance(stage, str) and registry.find(stage).repeatable

    for together, stages in groupby(entries, repeatable):
        if together:
            yield Group(passes=tuple(map(str, stages)))
        else:
            yield from (
                s if isinstance(s, Group) else Group(passes=(s,), max_rounds=1) for s in stages
            )


def _run_stage(ctx: Context, stage: Stage, reports: dict[str, PassReport]) -> None:
    settled: set[int] = set()  # steps that have nothing to do until another edits the model
    for _ in range(stage.max_rounds):
        for index, (step, options) in enumerate(stage.steps):
            report = reports[step.name]
            if lost := [need for need in step.needs if need in reports and reports[need].error]:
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
        with progress_of(f"running the pass {step.name}"):
            ctx.results[step.name] = step.run(ctx, options)
        if step.edits and not step.rules:  # no rewriter has kept the order and shapes up to date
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
