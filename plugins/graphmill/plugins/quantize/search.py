"""Confirm the solver's choice on the whole model, and adjust its allowance until it fits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphmill.engine import Answers, Judgement
from graphmill.plugins.quantize.layers import FLOAT, STORED
from graphmill.plugins.quantize.solver import Knapsack, Offer, solve
from graphmill.plugins.quantize.workbench import Workbench

_AIM = 0.75  # of the budget, since the gate has other samples and adds its allowance
_MOST_STEPS = 5
_CLOSE_ENOUGH = 0.7
_LEAST_SAVING = 0.01


@dataclass(frozen=True)
class TriedChoice:
    """One choice, as it did on the tuning samples."""

    allowance: float
    choice: tuple[Offer, ...]
    loss: float

    @property
    def predicted_loss(self) -> float:
        return sum(offer.loss for offer in self.choice)


@dataclass
class BudgetSearch:
    """Lasts from one of the pass's tries to the next."""

    bench: Workbench
    answers: Answers
    problem: Knapsack
    max_loss: float
    steps: list[TriedChoice] = field(default_factory=list)
    _offered: TriedChoice | None = None

    def next_choice(self, refusal: Judgement | None, for_size: bool) -> Sequence[Offer]:
        """The best choice that may pass the gates, given why the last one did not."""
        floats = tuple(offers[0] for offers in self.problem.offers)
        aim = _AIM * self.max_loss
        if refusal and refusal.gate in ("latency", "size"):
            if not for_size or not self._keep_only_stored_forms():
                return floats
        elif refusal and self._offered:
            excess = refusal.evidence.get("loss", 2 * self.max_loss) / self.max_loss
            aim = self._offered.loss * min(max(_AIM / excess, 0.25), 0.7)
        self._offered = self._best_within(aim) if aim > 0 else None
        return self._offered.choice if self._offered else floats

    def _keep_only_stored_forms(self) -> bool:
        """Stored weights cost no time. Returns whether any other form was on offer."""
        offers = [[o for o in own if o.form in (FLOAT, STORED)] for own in self.problem.offers]
        is_narrower = offers != self.problem.offers
        self.problem, self.steps = replace(self.problem, offers=offers), []
        return is_narrower

    def _best_within(self, aim: float) -> TriedChoice | None:
        def price(choice: Sequence[Offer]) -> float:
            return self.problem.price(choice, float("inf"))

        def best() -> TriedChoice | None:
            fitting = (step for step in self.steps if step.loss <= aim)
            return min(fitting, key=lambda step: price(step.choice), default=None)

        allowance = self._next_allowance(aim)
        for _ in range(_MOST_STEPS):
            choice = tuple(solve(self.problem, allowance))
            if (fit := best()) and price(choice) > (1 - _LEAST_SAVING) * price(fit.choice):
                break
            if all(offer.form == FLOAT for offer in choice):
                break
            run = self.bench.open([offer.form for offer in choice])
            loss = max(self.answers.estimate_losses(run))
            del run
            self.steps.append(TriedChoice(allowance, choice, loss))
            if _CLOSE_ENOUGH * aim <= loss <= aim:
                break
            allowance = self._next_allowance(aim)
        return best()

    def _next_allowance(self, aim: float) -> float:
        """Scale the last prediction by how wrong it was, staying below those that were too much."""
        if not self.steps:
            return 0.85 * aim
        last = self.steps[-1]
        scale = min(max(0.9 * aim / max(last.loss, 1e-12), 0.1), 4.0)
        too_much = [0.85 * step.predicted_loss for step in self.steps if step.loss > aim]
        return min([(last.allowance if scale > 1 else last.predicted_loss) * scale, *too_much])
