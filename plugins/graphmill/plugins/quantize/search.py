"""Confirm the solver's choice on the whole model, and correct its estimates until it fits."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphmill.engine import Judgement, report_progress
from graphmill.plugins.quantize.layers import FLOAT, Form
from graphmill.plugins.quantize.solver import Choice, Knapsack, Offer, solve

AIM = 0.75  # of the budget, since the gate has other samples and adds its allowance
_MOST_STEPS, _MOST_STEPS_TO_FIT = 6, 10
_CLOSE_ENOUGH = 0.75
_LEAST_SAVING = 0.01
_LEAST_SPEEDUP = 1.03
"""Two sessions of one model can differ by nearly this much."""
_SURE_SHARE, _SURE_S = 0.08, 2e-4
"""A predicted saving above this share of a request and this time is not timed again."""
_MORE_CAREFUL = 8
_LEAST_FACTOR = 0.1

Forms = Sequence[Form]


@dataclass(frozen=True)
class TriedChoice:
    """One choice, as it did on the tuning samples."""

    allowance: float
    choice: Choice
    loss: float

    @property
    def forms(self) -> Forms:
        return [offer.form for offer in self.choice]

    @property
    def predicted_loss(self) -> float:
        return sum(offer.loss for offer in self.choice)


@dataclass
class BudgetSearch:
    """The state of the search, which is kept when a gate refuses a choice and the pass retries."""

    problem: Knapsack
    max_loss: float
    for_size: bool
    measure_loss: Callable[[Forms], float]
    measure_speedup: Callable[[Forms, Forms], float]
    """How many times faster the whole model is in the second forms than in the first."""
    steps: list[TriedChoice] = field(default_factory=list)
    gains_no_time: bool = False
    """Whether the whole model turned out no faster for the forms that were faster alone."""
    _aim: float = 0.0
    _offered: TriedChoice | None = None

    def next_choice(self, refusal: Judgement | None) -> Forms:
        """The best choice that may pass the gates, given why the last one did not."""
        floats = [FLOAT] * len(self.problem.offers)
        if not refusal:
            self._aim = AIM * self.max_loss
        elif refusal.gate in ("latency", "size"):
            self.gains_no_time = not self._drop_slow_forms()
            if self.gains_no_time:
                return floats
        elif self._offered:
            excess = refusal.evidence.get("loss", 2 * self.max_loss) / self.max_loss
            self._aim = self._offered.loss * min(max(0.85 / excess, 0.25), 0.75)
        best = self._best_within(self._aim) if self._aim > 0 else None
        self._offered = best if self.for_size or not best else self._most_careful_as_fast(best)
        return self._offered.forms if self._offered else floats

    @property
    def offered_loss(self) -> float:
        """What the last choice lost on the tuning samples."""
        return self._offered.loss if self._offered else 0.0

    def gain_from(self, wider: Knapsack) -> float:
        """How many times cheaper the last choice would be with the offers of `wider`."""
        allowance, wider = 0.9 * self._aim, corrected(wider, self.steps)
        if allowance <= 0 or self.gains_no_time:
            return 1.0
        costs = [p.cost(solve(p, allowance)) for p in (corrected(self.problem, self.steps), wider)]
        (seconds, size_bytes), (fewer_seconds, fewer_bytes) = costs
        if self.for_size:
            return size_bytes / fewer_bytes if fewer_bytes else 1.0
        return (self.problem.other_s + seconds) / (self.problem.other_s + fewer_seconds)

    def _drop_slow_forms(self) -> bool:
        """Withdraw offers that may have slowed the last choice. Returns whether there were any."""
        tests: list[Callable[[Offer], bool]] = [lambda offer: max(offer.delays, default=0) <= 0]
        if self.for_size:  # stored weights cost no time
            tests.append(lambda offer: offer.form.bare == FLOAT)
        for is_kept in tests:
            if self._offered and not all(map(is_kept, self._offered.choice)):
                self.problem = self.problem.only(is_kept)
                return True
        return False

    def _best_within(self, aim: float) -> TriedChoice | None:
        def price(choice: Choice) -> float:
            return self.problem.price(choice, aim)

        def best() -> TriedChoice | None:
            fitting = (s for s in self.steps if s.loss <= aim and self._is_on_offer(s.choice))
            return min(fitting, key=lambda step: price(step.choice), default=None)

        allowance = 0.9 * aim
        for number in range(_MOST_STEPS_TO_FIT):
            choice = self._solve(allowance)
            if all(offer.form == FLOAT for offer in choice):
                break
            if fit := best():
                saving = 1 - price(choice) / price(fit.choice)
                if number >= _MOST_STEPS or saving < _LEAST_SAVING:
                    break
            loss = self._try(allowance, choice).loss
            if _CLOSE_ENOUGH * aim <= loss <= aim:
                break
            if loss > aim and number:  # the correction alone was not enough
                allowance *= 0.9 if number < _MOST_STEPS else 0.4
        return best()

    def _most_careful_as_fast(self, best: TriedChoice) -> TriedChoice | None:
        """Prefer a more accurate choice, unless `best` makes the whole model measurably faster."""
        while True:
            choice = self._solve(allowance := max(best.loss, 1e-12) / _MORE_CAREFUL)
            forms = [offer.form for offer in choice]
            before_s, after_s = (self.problem.cost(c)[0] for c in (choice, best.choice))
            is_sure = before_s - after_s > max(
                _SURE_SHARE * (self.problem.other_s + after_s), _SURE_S
            )
            if is_sure or forms == best.forms:
                return best
            if self.measure_speedup(forms, best.forms) >= _LEAST_SPEEDUP:
                return best
            if set(forms) == {FLOAT}:
                self.gains_no_time = True
                return None
            if (careful := self._try(allowance, choice)).loss >= best.loss:
                return best
            best = careful

    def _solve(self, allowance: float) -> Choice:
        found = solve(corrected(self.problem, self.steps), allowance)
        return self.problem.pick([offer.form for offer in found])

    def _try(self, allowance: float, choice: Choice) -> TriedChoice:
        if known := next((step for step in self.steps if step.choice == choice), None):
            return known
        report_progress(f"trying choice {len(self.steps) + 1} on the whole model")
        loss = min(self.measure_loss([offer.form for offer in choice]), 1.0)
        self.steps.append(TriedChoice(allowance, choice, loss))
        return self.steps[-1]

    def _is_on_offer(self, choice: Choice) -> bool:
        return all(offer in own for offer, own in zip(choice, self.problem.offers, strict=True))


def corrected(problem: Knapsack, steps: Sequence[TriedChoice]) -> Knapsack:
    """The problem with each offer's loss scaled, so that they add up to what the steps measured.

    The factors are the mean of a Gaussian process. Each has a part in common with all offers, with
    those of its kernel and with those of its layer, and a part of its own. So one step scales all
    losses alike, and later steps put the blame on the offers in which they differ.
    """
    if not (steps := [step for step in steps if step.predicted_loss]):
        return problem
    by_kernel = [defaultdict[str, float](float) for _ in steps]
    for totals, step in zip(by_kernel, steps, strict=True):
        for offer in step.choice:
            totals[offer.form.kernel] += offer.loss
    predicted = np.array([step.predicted_loss for step in steps])

    def covariances(layer: int, form: Form) -> np.ndarray:
        """The covariance of one offer's factor with each step's loss."""
        chosen = [step.choice[layer] for step in steps]
        own = [offer.loss * (1 + (offer.form == form)) / 4 for offer in chosen]
        return np.asarray(predicted + [totals[form.kernel] for totals in by_kernel] + own)

    gram = [sum(o.loss * covariances(i, o.form) for i, o in enumerate(s.choice)) for s in steps]
    measured = np.array([step.loss for step in steps])
    noise = np.diag(np.square(0.05 * predicted))
    weights = np.linalg.solve(np.array(gram) + noise, measured - predicted)

    def scaled(layer: int, offer: Offer) -> Offer:
        factor = 1 + float(covariances(layer, offer.form) @ weights)
        return replace(offer, loss=offer.loss * max(factor, _LEAST_FACTOR))

    offers = [[scaled(i, offer) for offer in own] for i, own in enumerate(problem.offers)]
    return replace(problem, offers=offers)
