"""Measure what each form of each layer costs in time and bytes, and what it does to the outputs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import Answers, Array, walk
from graphmill.plugins.quantize.chains import upstream_convs
from graphmill.plugins.quantize.conv import Conv
from graphmill.plugins.quantize.kernel_times import Times, time_layers
from graphmill.plugins.quantize.layers import (
    FLOAT,
    SHARED,
    STATIC,
    STORED,
    Allowed,
    Form,
    weight_tensor,
)
from graphmill.plugins.quantize.solver import Knapsack, Link, Offer
from graphmill.plugins.quantize.table import Table
from graphmill.plugins.quantize.workbench import Workbench

TOKENS_PER_PROMPT = 32
"""A decoder's cost is that of one prompt and this many new tokens."""
_OTHER_GOAL = 0.05  # the price of bytes under the goal latency, and of time under the goal size
_LEAST_GAIN = 0.03
_PROBING_S = 30.0
_MOST_SAMPLES_A_PROBE = 8
_LEAST_LOSS = 1e-9
_LINEAR_RANGE = 30.0  # how much worse than a layer's best form its probe may be


@dataclass(frozen=True)
class Study:
    problem: Knapsack
    seconds: list[dict[Form, dict[str, float]]]
    """For each layer and each form that was timed, the CPU time by workload."""


def study_layers(bench: Workbench, answers: Answers, allowed: Allowed) -> Study:
    layers = bench.layers
    forms = [
        layer.forms(allowed) if bench.is_calibrated(index) else []
        for index, layer in enumerate(layers)
    ]
    times = time_layers(layers, forms, bench.shapes, bench.seen, bench.target, allowed.opset)
    links = _links(bench, times)
    seconds = [
        {form: {name: _seconds(t, form) for name, t in found.items()} for form in (FLOAT, *own)}
        for own, found in zip(forms, times, strict=True)
    ]
    offers = [_offers(bench, index, seconds[index], links, allowed) for index in range(len(layers))]
    heads = {i: t.head for i, t in enumerate(layers) if isinstance(t, Table) and t.head is not None}
    for table, head in heads.items():
        if not offers[head][-1].loss or not _anchor(offers[head][1:]).form.is_shareable:
            offers[table] = [offer for offer in offers[table] if offer.form != SHARED]
    offers = _with_losses(bench, answers, offers)
    weights = _float_weights(bench)
    total_s = sum(own[0].seconds for own in offers)
    per_second, per_byte = 1 / (total_s or 1), 1 / (sum(weights.values()) or 1)
    if allowed.for_size:
        per_second *= _OTHER_GOAL
    else:
        per_byte *= _OTHER_GOAL
    return Study(Knapsack(offers, weights, per_second, per_byte, links, heads), seconds)


def _seconds(times: Times, form: Form) -> float:
    steps_before = form.is_centred + bool(form.smoothing)
    return times.kernels[STORED if form == FLOAT else form.bare] + steps_before * times.overhead_s


def _weighted(by_workload: Mapping[str, float]) -> float:
    return sum(s * (TOKENS_PER_PROMPT if name == "token" else 1) for name, s in by_workload.items())


def _links(bench: Workbench, times: Sequence[Mapping[str, Times]]) -> list[Link]:
    upstream, links = upstream_convs(bench.layers), []
    downstream = defaultdict(list)
    for index, others in upstream.items():
        for other in others:
            downstream[other].append(index)
    for index, layer in enumerate(bench.layers):
        if isinstance(layer, Conv):
            entry_s = _weighted({name: t.overhead_s for name, t in times[index].items()})
            links.append(Link(index, tuple(upstream.get(index, ())), entry_s))
            links.append(Link(index, tuple(downstream[index]), entry_s * bench.growth[index]))
    return links


def _offers(
    bench: Workbench,
    index: int,
    seconds: Mapping[Form, Mapping[str, float]],
    links: Sequence[Link],
    allowed: Allowed,
) -> list[Offer]:
    """Float, then the forms worth having. As yet `loss` is the layer's own error, if known."""
    layer, offers = bench.layers[index], []
    float_s = _weighted(seconds[FLOAT])
    for form in (form for form in seconds if form != FLOAT):
        form_s = _weighted(seconds[form])
        if isinstance(layer, Conv) and form == STATIC:  # it was timed with both conversions
            form_s = max(form_s - sum(x.seconds for x in links if x.layer == index), form_s / 5)
        elif form in (STORED, SHARED):
            if float_s and not allowed.for_size:
                continue
        elif form_s >= (1 - _LEAST_GAIN) * float_s:
            continue
        offers.append(Offer(form, form_s, layer.size_bytes(form)))
    errors = layer.local_errors([o.form for o in offers], bench.seen[index]) if offers else {}
    if errors:
        offers = [replace(o, loss=errors[o.form]) for o in offers if math.isfinite(errors[o.form])]
        offers = [offer for offer in offers if not any(_beats(other, offer) for other in offers)]
    return [Offer(FLOAT, float_s, 0), *offers]


def _beats(first: Offer, second: Offer) -> bool:
    a, b = ((offer.seconds, offer.size_bytes, offer.loss) for offer in (first, second))
    return a != b and all(x <= y for x, y in zip(a, b, strict=True))


def _with_losses(
    bench: Workbench, answers: Answers, offers: Sequence[Sequence[Offer]]
) -> list[list[Offer]]:
    """Run the model with one layer changed at a time, and see how far its outputs move.

    Of a layer whose own errors are known, only the likeliest form is run. The loss of each other
    form is taken to be in proportion to its error.
    """
    anchors = {index: _anchor(own[1:]) for index, own in enumerate(offers) if own[-1].loss}
    options = [
        (index, offer.form)
        for index, own in enumerate(offers)
        for offer in ([anchors[index]] if index in anchors else own[1:])
    ]
    losses = dict(zip(options, _probe(bench, answers, options), strict=True))

    def loss(index: int, offer: Offer) -> float:
        if anchor := anchors.get(index):
            return losses[index, anchor.form] * offer.loss / anchor.loss
        return losses[index, offer.form]

    return [
        [own[0], *(replace(offer, loss=loss(index, offer)) for offer in own[1:])]
        for index, own in enumerate(offers)
    ]


def _anchor(offers: Sequence[Offer]) -> Offer:
    offers = [offer for offer in offers if offer.loss]
    least = min(offer.loss for offer in offers)
    sound = [offer for offer in offers if offer.loss <= _LINEAR_RANGE * least]
    fastest = min(offer.seconds for offer in sound)
    return min((o for o in sound if o.seconds <= 1.15 * fastest), key=lambda offer: offer.loss)


def _probe(bench: Workbench, answers: Answers, options: Sequence[tuple[int, Form]]) -> list[float]:
    """Each option's loss. Where runs are slow, neighbours are run together and share theirs."""
    if not options:
        return []
    run, switches = bench.open_switched(options)
    runs = max(int(_PROBING_S / answers.run_s), 8)
    samples = min(max(runs // len(options), 2), _MOST_SAMPLES_A_PROBE)
    by_form: dict[bool, list[int]] = defaultdict(list)  # two forms of a layer are never together
    for number, (_, form) in enumerate(options):
        by_form[form == STORED].append(number)
    together = math.ceil(len(options) * samples / runs)
    losses: dict[int, Array] = {}
    for numbers in by_form.values():
        for group in (numbers[i : i + together] for i in range(0, len(numbers), together)):
            state = {name: np.array(number in group) for number, name in enumerate(switches)}

            def run_group(feeds: Mapping[str, Any], state: Mapping[str, Any] = state) -> Any:
                return run({**feeds, **state})

            found = np.clip(answers.estimate_losses(run_group, samples), _LEAST_LOSS, 1.0)
            losses |= dict.fromkeys(group, found / len(group))
    return _blend(np.array([losses[number] for number in range(len(options))]))


def _blend(losses: Array) -> list[float]:
    """One loss for each row, from a column for each measure.

    The worst measure decides, but on a few samples it may have missed what the others saw. So the
    others are scaled up to its usual size, and all have a say.
    """
    worst = losses.max(1, keepdims=True)
    scaled = losses * np.median(worst / losses, axis=0)
    return [float(loss) for loss in np.minimum((worst[:, 0] + scaled.mean(1)) / 2, 1.0)]


def _float_weights(bench: Workbench) -> dict[tuple[int, ...], int]:
    """The bytes that are saved once all of some layers have left float."""
    users: dict[ir.Value, list[int]] = defaultdict(list)
    for index, layer in enumerate(bench.layers):
        for value in layer.weights:
            users[value].append(index)
    replaced = {node for layer in bench.layers for site in layer.sites for node in site.nodes}
    for node in walk(bench.model.graph):
        if node.op_type == "Transpose" and replaced.issuperset(node.outputs[0].consumers()):
            replaced.add(node)
    weights: dict[tuple[int, ...], int] = defaultdict(int)
    for value, layers in users.items():
        if replaced.issuperset(value.consumers()):
            weights[tuple(layers)] += weight_tensor(value).nbytes
    return dict(weights)
