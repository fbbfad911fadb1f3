"""Choose one offer for each layer with CP-SAT: the cheapest mix whose losses fit an allowance."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from graphmill.plugins.quantize.layers import FLOAT, SHARED, STATIC, Form

if TYPE_CHECKING:
    from ortools.sat.python.cp_model import CpModel, IntVar

_UNITS = 1_000_000
_LEAST_TIME_SAVED, _LEAST_SIZE_SAVED = 0.02, 0.004  # bytes have no noise, so less of them counts
_WORK = 2.0  # in CP-SAT's deterministic seconds


@dataclass(frozen=True)
class Offer:
    """One form of one layer, as measured."""

    form: Form
    seconds: float
    size_bytes: int
    """Of the tensors that the form adds. Float weights are counted apart, as layers share them."""
    loss: float = 0.0
    delays: tuple[float, ...] = ()
    """For each workload, the time that the form adds, as a share of all float layers' time."""


Choice = Sequence[Offer]
"""One offer for each layer."""


@dataclass(frozen=True)
class Link:
    """What an int8 convolution pays to convert on one side, unless all `neighbours` are int8."""

    layer: int
    neighbours: tuple[int, ...]
    seconds: float


@dataclass(frozen=True)
class Knapsack:
    offers: Sequence[Sequence[Offer]]
    """For each layer. The first is float."""
    weights: Mapping[tuple[int, ...], int]
    """The bytes of float weights, by the layers that read them."""
    links: Sequence[Link] = field(default_factory=list)
    heads: Mapping[int, int] = field(default_factory=dict)
    """For each tied table, the layer whose weights it can share."""
    other_s: float = 0.0
    """The time that a request spends outside the layers."""
    time_price: float = 1.0
    size_price: float = 1.0
    """The objective's weights for the float model's whole time, and for all its bytes."""

    @cached_property
    def float_s(self) -> float:
        return sum(own[0].seconds for own in self.offers)

    @cached_property
    def per_second(self) -> float:
        return self.time_price / ((self.other_s + self.float_s) or 1)

    @cached_property
    def per_byte(self) -> float:
        return self.size_price / (sum(self.weights.values()) or 1)

    @property
    def price_of_loss(self) -> float:
        """The price of the whole allowance, so that no accuracy is spent on a tiny saving."""
        return _LEAST_TIME_SAVED * self.time_price + _LEAST_SIZE_SAVED * self.size_price

    def only(self, is_kept: Callable[[Offer], bool]) -> Knapsack:
        """The same problem with fewer offers. Float stays."""
        return replace(self, offers=[[own[0], *filter(is_kept, own[1:])] for own in self.offers])

    def pick(self, forms: Sequence[Form]) -> Choice:
        pairs = zip(self.offers, forms, strict=True)
        return [next(offer for offer in own if offer.form == form) for own, form in pairs]

    def cost(self, choice: Choice) -> tuple[float, int]:
        """The seconds and the bytes of a choice."""
        seconds = sum(offer.seconds for offer in choice)
        for link in self.links:
            is_joined = link.neighbours and all(choice[i].form == STATIC for i in link.neighbours)
            seconds += link.seconds * (choice[link.layer].form == STATIC and not is_joined)
        kept = (
            n for users, n in self.weights.items() if any(choice[i].form == FLOAT for i in users)
        )
        return seconds, sum(offer.size_bytes for offer in choice) + sum(kept)

    def price(self, choice: Choice, allowance: float) -> float:
        """The objective that `solve` minimizes."""
        seconds, size_bytes = self.cost(choice)
        loss = self.price_of_loss * sum(offer.loss for offer in choice) / allowance
        return self.per_second * seconds + self.per_byte * size_bytes + loss


def solve(problem: Knapsack, allowance: float) -> list[Offer]:
    """The choice of least price whose losses add up to no more than `allowance`."""
    from ortools.sat.python import cp_model

    model = cp_model.CpModel()
    picks = [
        {offer: model.new_bool_var("") for offer in offers if offer.loss <= allowance}
        for offers in problem.offers
    ]
    for pick in picks:
        model.add_exactly_one(pick.values())
    _share_only_int8(model, problem, picks)
    every = [(offer, chosen) for pick in picks for offer, chosen in pick.items()]
    model.add(sum(round(_UNITS * o.loss / allowance) * chosen for o, chosen in every) <= _UNITS)
    _slow_no_workload(model, every)
    seconds = [(o.seconds, chosen) for o, chosen in every] + _conversions(model, problem, picks)
    sizes = [(o.size_bytes, chosen) for o, chosen in every] + _kept_weights(model, problem, picks)
    prices = [
        *((problem.per_second * amount, chosen) for amount, chosen in seconds),
        *((problem.per_byte * amount, chosen) for amount, chosen in sizes),
        *((problem.price_of_loss * offer.loss / allowance, chosen) for offer, chosen in every),
    ]
    model.minimize(sum(round(_UNITS * price) * chosen for price, chosen in prices))
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.catch_sigint_signal = False
    solver.parameters.max_deterministic_time = _WORK
    solver.parameters.linearization_level = 2
    solver.parameters.absolute_gap_limit = _UNITS / 2000
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return [offers[0] for offers in problem.offers]
    return [offer for offer, chosen in every if solver.value(chosen)]


def _share_only_int8(
    model: CpModel, problem: Knapsack, picks: Sequence[Mapping[Offer, IntVar]]
) -> None:
    """shared[table] <= the sum of the head's shareable offers."""
    for table, head in problem.heads.items():
        shareable = sum(chosen for o, chosen in picks[head].items() if o.form.is_shareable)
        for chosen in (chosen for o, chosen in picks[table].items() if o.form == SHARED):
            model.add(chosen <= shareable)


def _slow_no_workload(model: CpModel, every: Sequence[tuple[Offer, IntVar]]) -> None:
    """The sum of the chosen offers' delays <= 0, for each workload."""
    for workload in range(max((len(offer.delays) for offer, _ in every), default=0)):
        delays = ((offer.delays[workload], chosen) for offer, chosen in every if offer.delays)
        model.add(sum(round(_UNITS * delay) * chosen for delay, chosen in delays) <= 0)


def _conversions(
    model: CpModel, problem: Knapsack, picks: Sequence[Mapping[Offer, IntVar]]
) -> list[tuple[float, IntVar]]:
    """pays >= int8[layer] - int8[neighbour], for each neighbour."""

    def is_int8(layer: int) -> IntVar | int:
        return next((chosen for o, chosen in picks[layer].items() if o.form == STATIC), 0)

    terms = []
    for link in problem.links:
        pays = model.new_bool_var("")
        for other in [is_int8(layer) for layer in link.neighbours] or [0]:
            model.add(pays >= is_int8(link.layer) - other)
        terms.append((link.seconds, pays))
    return terms


def _kept_weights(
    model: CpModel, problem: Knapsack, picks: Sequence[Mapping[Offer, IntVar]]
) -> list[tuple[int, IntVar]]:
    """kept >= float[layer], for each layer that reads the weights."""
    terms = []
    for users, size_bytes in problem.weights.items():
        kept = model.new_bool_var("")
        for layer in users:
            model.add_implication(picks[layer][problem.offers[layer][0]], kept)
        terms.append((size_bytes, kept))
    return terms
