"""The `lower` pass: profile the model, try other forms of its costly places, keep the faster.

A form is a rule that keeps the answers and may or may not be faster. What a runtime fuses, and how
good its kernels are, changes with its version and with the CPU, so every choice is measured.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import numpy as np

from graphmill.engine.errors import unknown_name
from graphmill.engine.model.graphs import walk
from graphmill.engine.option_types import Names
from graphmill.engine.passes.context import Context
from graphmill.engine.passes.prepare import finish, unlist_weights
from graphmill.engine.rewrite.builder import Builder
from graphmill.engine.rewrite.driver import by_value
from graphmill.engine.rewrite.pattern import Bindings
from graphmill.engine.rewrite.rule import Rule
from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.target import Target
from graphmill.engine.runtime.timing import speedup
from graphmill.engine.runtime.values import Run, runtime_errors
from graphmill.engine.samples.workloads import Workload
from graphmill.engine.settings import Options

LOWER = "lower"
_LEAST_SHARE = 0.015
"""A form is tried only if the nodes that it replaces take this share of the time."""
_LEAST_GAIN = 1.01
_BUDGETS_S = (0.3, 0.5, 0.8, 1.2)
"""Stages of timing. A later one runs only while the outcome is in doubt."""
_FEWEST_ROUNDS = 5
_FEWEST_ROUNDS_TO_WIN = 15
"""On a busy machine, five rounds have shown gains of 10% that were not there."""
_PROFILE_RUNS = 3

Places = dict[str, set[str | None]]
"""For each form that matches, the names of the nodes that it would replace."""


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
        if LOWER not in ctx.retries.memo:  # verification replays the pass to find a wrong form
            ctx.retries.memo[LOWER] = _Search(ctx).run()
        forms, trials = ctx.retries.memo[LOWER]
        if trials:
            ctx.detail(title="Forms tried", **ctx.target.machine(), trials=trials)
            ctx.detail(forms=",".join(_apply(ctx, forms)))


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
    """The model with some forms applied, as the target runs it."""

    ctx: Context
    forms: list[str]
    _run: Run | None = None

    def with_forms(self, forms: Sequence[str]) -> "_Variant":
        ctx = self.ctx._fork()
        applied = _apply(ctx, forms)
        finish(ctx.model, ctx.shapes)  # the declared shapes decide what a runtime fuses
        unlist_weights(ctx.model)
        return _Variant(ctx, [*self.forms, *applied])

    @property
    def run(self) -> Run:
        self._run = self._run or self.ctx.target.load(self.ctx.model, "serving")
        return self._run


@dataclass
class _Search:
    ctx: Context
    trials: list[dict[str, Any]] = field(default_factory=list)

    def run(self) -> tuple[list[str], list[dict[str, Any]]]:
        """The forms to apply in order, and a record of each that was tried."""
        best = _Variant(self.ctx, []).with_forms([])
        while (better := self._improve(best)) is not best:
            best = better
        return best.forms, self.trials

    def _improve(self, start: _Variant) -> _Variant:
        """Profile `start`, and try the untried forms, from the costliest places down."""
        places = self._places(start.ctx)
        shares = self._shares(start.ctx, places) if places else {}
        best = start
        for form in sorted(shares, key=lambda form: -shares[form]):
            if shares[form] < _LEAST_SHARE:
                break
            kept = best.forms[len(start.forms) :]
            if any(places[form] & places[rival] for rival in kept):
                variant = start.with_forms([form, *kept])  # it gets the places that both want
            else:
                variant = best.with_forms([form])
            trial = {"form": form, "share_of_time": round(shares[form], 3)}
            self.trials.append(trial | self._judge(best, variant, form))
            if self.trials[-1]["kept"]:
                best._run, best = None, variant
            del variant  # so that no more than two sessions are ever open
        return best

    def _places(self, ctx: Context) -> Places:
        for number, node in enumerate(walk(ctx.model.graph)):
            node.name = f"place{number}"
        places: Places = defaultdict(set)
        tried = {trial["form"] for trial in self.trials}
        untried = [rule for rule in _rules(ctx) if rule.name not in tried]
        settings = ({f.name: getattr(rule, f.name) for f in fields(rule)} for rule in untried)
        ctx.rewrite([_Survey(**each, places=places) for each in settings])
        return places

    def _shares(self, ctx: Context, places: Places) -> dict[str, float]:
        """The most that each form's places may take of the time of the typical workloads."""
        operators = {node.name: node.op_type for node in walk(ctx.model.graph)}
        seconds: dict[str | None, float] = defaultdict(float)
        for load in (load for load in self.ctx.samples.workloads if load.size == "typical"):
            for node in ctx.target.profile(ctx.model, load.feeds, _PROFILE_RUNS).nodes:
                is_ours = operators.get(node.name) == node.operator
                seconds[node.name if is_ours else None] += node.seconds * load.weight
        # A node that the profile lacks may be part of any node that the runtime has made.
        spent = {form: {n if n in seconds else None for n in ns} for form, ns in places.items()}
        total = sum(seconds.values()) or 1
        return {form: sum(seconds[name] for name in spent[form]) / total for form in spent}

    def _judge(self, best: _Variant, variant: _Variant, form: str) -> dict[str, Any]:
        if form not in variant.forms:
            return {"kept": False, "problem": "it could not be applied"}
        before, loads = best.run, self.ctx.samples.workloads
        try:
            with runtime_errors():
                return _race(self.ctx.target, before, variant.run, loads)
        except RunError as error:
            return {"kept": False, "problem": f"the target cannot run it: {error}"}


def _race(target: Target, before: Run, after: Run, loads: Sequence[Workload]) -> dict[str, Any]:
    """Whether `after` serves the weighted traffic faster, and no workload clearly slower."""
    actions = [partial(run, load.feeds) for load in loads for run in (before, after)]
    weights, times = np.array([load.weight for load in loads]), np.empty((len(actions), 0))
    for budget_s in _BUDGETS_S:
        more = target.time_rounds(actions, budget_s=budget_s, fewest_rounds=_FEWEST_ROUNDS)
        times = np.hstack([times, more])
        low, gain, high = np.percentile(
            weights @ times[::2] / (weights @ times[1::2]), [25, 50, 75]
        )
        error = (high - low) / math.sqrt(times.shape[1])  # about the median's standard error
        found = [*map(speedup, times[::2], times[1::2])]
        is_clear = gain - 3 * error > _LEAST_GAIN and min(one.ratio for one in found) >= 1
        if (is_clear and times.shape[1] >= _FEWEST_ROUNDS_TO_WIN) or gain + error < _LEAST_GAIN:
            break
    is_faster = gain >= _LEAST_GAIN and gain - 2 * error > 1
    ratios = {load.name: round(float(one.ratio), 3) for load, one in zip(loads, found, strict=True)}
    return {
        "kept": bool(is_faster and not any(one.is_slower for one in found)),
        "speedup": round(float(gain), 3),
        "rounds": times.shape[1],
        **(ratios if len(loads) > 1 else {}),
    }
