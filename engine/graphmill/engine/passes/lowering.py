"""The `lower` pass: profile the model, try other forms of its costly places, keep the faster.

A form is a rule that keeps the answers and may or may not be faster. What a runtime fuses, and how
good its kernels are, changes with its version and with the CPU, so every choice is measured.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphmill.engine.errors import unknown_name
from graphmill.engine.model.graphs import walk
from graphmill.engine.option_types import Names
from graphmill.engine.passes.context import Context
from graphmill.engine.passes.prepare import finish, unlist_weights
from graphmill.engine.passes.remembered import Remembered, architecture_key
from graphmill.engine.rewrite.builder import Builder
from graphmill.engine.rewrite.driver import by_value
from graphmill.engine.rewrite.pattern import Bindings
from graphmill.engine.rewrite.rule import Rule
from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.profile import Profile, comparable_seconds
from graphmill.engine.runtime.timing import speedup
from graphmill.engine.runtime.values import Array, runtime_errors
from graphmill.engine.settings import Options

LOWER = "lower"
_LEAST_SHARE = 0.01
"""A form is tried only if the nodes that it replaces take this share of the time."""
_LEAST_PROFILED_GAIN, _LEAST_RACED_GAIN = 1.002, 1.02
"""What a form must gain on the whole traffic, by two profiles or by two sessions in turns."""
_SURE_PROFILED_GAIN, _SURE_RACED_GAIN = 1.02, 1.1
"""A smaller gain may be the luck of one session, so new sessions must show it again."""
_WORST_SPEED = 0.98
"""The share of its speed before lowering that every size of request must keep."""
_RACE_S, _RACE_ROUNDS = 0.3, 5

Places = dict[str, set[str | None]]
"""For each form that matches, the names of the nodes that it would replace."""


class _Outcome(NamedTuple):
    forms: list[str]
    """To apply in order."""
    trials: list[dict[str, Any]]


class LowerOptions(Options):
    forms: Names | None = None
    """Apply these forms in this order, and measure nothing. A report lists the forms it chose."""


def lower(ctx: Context, options: LowerOptions) -> None:
    """Rewrite the costliest places into the forms that the target runs fastest."""
    if options.forms is not None:
        _apply(ctx, options.forms)
    elif not ctx.samples.workloads:
        ctx.warn("no inputs were found to time the model on, so no form was tried")
    else:
        key = f"{LOWER} {len(ctx.retries.refusals)}"
        if key not in ctx.retries.memo:  # verification replays the pass to find a wrong form
            ctx.retries.memo[key] = _recall_or_search(ctx)
        title, (forms, trials) = ctx.retries.memo[key]
        if trials:
            ctx.detail(title=title, **ctx.target.machine(), trials=trials)
            ctx.detail(forms=",".join(_apply(ctx, forms)))


def _recall_or_search(ctx: Context) -> tuple[str, _Outcome]:
    allowed = [rule.name for rule in _rules(ctx)], ctx.settings.skip, ctx.settings.math
    architecture = architecture_key(ctx.model, ctx.samples.workloads)
    key = architecture, ctx.registry.versions, ctx.target.version, *allowed
    remembered = Remembered(_Outcome, ctx.target, key)
    if not ctx.retries.refusals and (earlier := remembered.recall()):
        ctx.retries.is_offered = True  # if a gate refuses these forms, a search follows
        return "Forms tried on an earlier model with this architecture", earlier
    remembered.keep(found := _Search(ctx).run())
    return "Forms tried", found


def _rules(ctx: Context) -> Sequence[Rule]:
    return ctx.registry.find(LOWER).rules


def _apply(ctx: Context, forms: Iterable[str]) -> list[str]:
    """Apply each form in turn, and return those that changed the model."""
    for name in (forms := list(forms)):
        if not (rules := [rule for rule in _rules(ctx) if rule.name == name]):
            raise unknown_name("form", name, [rule.name for rule in _rules(ctx)])
        ctx.rewrite(rules)
    return [name for name in forms if name in ctx._report.rewrites]


@dataclass(frozen=True, eq=False)
class _Survey(Rule):
    """A rule that only notes the nodes which it would replace."""

    places: Places

    def apply(self, b: Builder, found: Bindings) -> None:
        if (replacement := super().apply(b, found)) is not None:
            dead = b.effect(by_value(replacement, [b.node])).dead
            self.places[self.name].update(node.name for node in dead)


@dataclass
class _Variant:
    """The model with some forms applied. A node has the same name in every variant that has it."""

    ctx: Context
    forms: list[str]
    speeds: Array = field(default_factory=lambda: np.ones(1))
    """For each workload, its speed over that without any form."""

    @cached_property
    def profiles(self) -> list[Profile]:
        """One for each workload."""
        return self.new_profiles()

    def new_profiles(self) -> list[Profile]:
        calls = [load.feeds for load in self.ctx.samples.workloads]
        return self.ctx.target.profile(self.ctx.model, calls)

    def with_forms(self, forms: Sequence[str]) -> "_Variant":
        ctx, applied = self.ctx._fork(), list[str]()
        for form in forms:
            old = {*map(_identity, walk(ctx.model.graph))}
            applied += _apply(ctx, [form])
            _name([node for node in walk(ctx.model.graph) if _identity(node) not in old], form)
        finish(ctx.model, ctx.shapes)  # the declared shapes decide what a runtime fuses
        unlist_weights(ctx.model)
        return _Variant(ctx, [*self.forms, *applied])


def _weights(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and value.is_initializer()]


def _identity(node: ir.Node) -> Hashable:
    """A copy that keeps a node's name, operator and weights counts as the same node."""
    return (node.name, node.op_type, *weights) if (weights := _weights(node)) else node


def _name(nodes: Iterable[ir.Node], maker: str) -> None:
    """Name nodes by their kind, so that a form gives them the same names each time."""
    counts = Counter[str]()
    for node in nodes:
        sizes = [value.const_value.size for value in _weights(node) if value.const_value]
        kind = f"{maker}/{node.op_type}{sizes}"
        counts[kind] += 1
        node.name = f"{kind}{counts[kind]}"


@dataclass
class _Search:
    ctx: Context
    trials: list[dict[str, Any]] = field(default_factory=list)

    def run(self) -> _Outcome:
        best = _Variant(self.ctx, []).with_forms([])
        _name(walk(best.ctx.model.graph), "source")
        while (better := self._improve(best)) is not best:
            best = better
        return _Outcome(best.forms, self.trials)

    def _improve(self, start: _Variant) -> _Variant:
        """Try the untried forms, from the costliest places of `start` down."""
        places = self._places(start.ctx)
        shares = self._shares(start, places) if places else {}
        best = start
        for form in sorted(shares, key=lambda form: -shares[form]):
            if shares[form] < _LEAST_SHARE:
                break
            kept = best.forms[len(start.forms) :]
            if any(places[form] & places[rival] for rival in kept):
                variant = start.with_forms([form, *kept])  # it gets what both want
            else:
                variant = best.with_forms([form])
            trial = {"form": form, "share_of_time": round(shares[form], 3)}
            self.trials.append(trial | self._judge(best, variant, form))
            best = variant if self.trials[-1]["kept"] else best
        return best

    def _places(self, ctx: Context) -> Places:
        places: Places = defaultdict(set)
        tried = {trial["form"] for trial in self.trials}
        untried = [rule for rule in _rules(ctx) if rule.name not in tried]
        settings = ({f.name: getattr(rule, f.name) for f in fields(rule)} for rule in untried)
        ctx.rewrite([_Survey(**each, places=places) for each in settings])
        return places

    def _shares(self, variant: _Variant, places: Places) -> dict[str, float]:
        """The most that each form's places may take of the traffic's time."""
        operators = {node.name: node.op_type for node in walk(variant.ctx.model.graph)}
        seconds: dict[str | None, float] = defaultdict(float)
        for load, profile in zip(self.ctx.samples.workloads, variant.profiles, strict=True):
            for node in profile.nodes:
                is_ours = operators.get(node.name) == node.operator
                seconds[node.name if is_ours else None] += node.seconds * load.weight
        # A node that the profile lacks may be part of any node that the runtime has made.
        spent = {form: {n if n in seconds else None for n in ns} for form, ns in places.items()}
        total = sum(seconds.values()) or 1
        return {form: sum(seconds[name] for name in spent[form]) / total for form in spent}

    def _judge(self, best: _Variant, variant: _Variant, form: str) -> dict[str, Any]:
        """Whether `variant` serves the weighted traffic faster, and no workload clearly slower."""
        if form not in variant.forms:
            return {"kept": False, "problem": "it could not be applied"}
        loads = self.ctx.samples.workloads
        try:
            with runtime_errors():
                pairs, least_gain = self._compare(best, variant)
        except RunError as error:
            return {"kept": False, "problem": f"the target cannot run it: {error}"}
        gain, ratios = self._gain(pairs), pairs[:, 0] / pairs[:, 1]
        variant.speeds = best.speeds * ratios
        by_name = zip((load.name for load in loads), ratios.round(3).tolist(), strict=True)
        return {
            "kept": bool(gain >= least_gain and variant.speeds.min() >= _WORST_SPEED),
            "speedup": round(gain, 3),
            **dict(by_name if len(loads) > 1 else ()),
        }

    def _compare(self, best: _Variant, variant: _Variant) -> tuple[Array, float]:
        """Each workload's time in both variants, and the least gain that is no noise."""
        profiled = [*map(comparable_seconds, best.profiles, variant.profiles)]
        if None not in profiled:
            pairs = np.array(profiled)
            if _LEAST_PROFILED_GAIN <= self._gain(pairs) < _SURE_PROFILED_GAIN:
                again = map(comparable_seconds, best.new_profiles(), variant.new_profiles())
                repeated = [new or old for new, old in zip(again, profiled, strict=True)]
                pairs = min(pairs, np.array(repeated), key=self._gain)
            return pairs, _LEAST_PROFILED_GAIN
        raced = self._race(best, variant)
        if _LEAST_RACED_GAIN <= self._gain(raced) < _SURE_RACED_GAIN:
            raced = min(raced, self._race(best, variant), key=self._gain)
        return raced, _LEAST_RACED_GAIN

    def _race(self, *variants: _Variant) -> Array:
        """Time new sessions of the two variants in turns."""
        target, pairs = self.ctx.target, []
        runs = [target.load(variant.ctx.model, "serving") for variant in variants]
        for load in self.ctx.samples.workloads:
            actions = [partial(run, load.feeds) for run in runs]
            times = target.time_rounds(actions, budget_s=_RACE_S, fewest_rounds=_RACE_ROUNDS)
            pairs.append(((found := speedup(*times)).before_s, found.after_s))
        return np.array(pairs)

    def _gain(self, pairs: Array) -> float:
        old_s, new_s = np.array([load.weight for load in self.ctx.samples.workloads]) @ pairs
        return float(old_s / new_s)
