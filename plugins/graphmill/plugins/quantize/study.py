"""Measure what each form of each layer costs in time and bytes, and what it does to the outputs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphmill.engine import Answers, Array, report_progress, walk
from graphmill.plugins.quantize.chains import upstream_convs
from graphmill.plugins.quantize.conv import Conv
from graphmill.plugins.quantize.kernel_times import OVERHEAD, Times, time_layers
from graphmill.plugins.quantize.layers import (
    FLOAT,
    SHARED,
    STATIC,
    STORED,
    STORED_16,
    Allowed,
    Form,
    Layer,
    weight_tensor,
)
from graphmill.plugins.quantize.solver import Knapsack, Link, Offer
from graphmill.plugins.quantize.table import Table
from graphmill.plugins.quantize.workbench import Workbench

_TIMING_NOISE = 0.03
_PROBING_S = 30.0
MOST_SAMPLES_A_PROBE = 8
_LEAST_LOSS = 1e-9
_FAINT = 1e-4  # below this share of a layer's worst loss, a measure counts as unaffected
_LOSS_OF_16_BITS = 1e-3  # of the best other form's; the true share is too small to measure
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
    report_progress(f"timing the forms of {len(layers)} layers")
    times = time_layers(bench, forms)
    links = _links(bench, times)
    seconds = [*map(_seconds, layers, forms, times)]
    totals = {w.name: sum(own[FLOAT][w.name] for own in seconds) for w in bench.workloads}
    offers = [_offers(bench, i, own, totals, links, allowed) for i, own in enumerate(seconds)]
    heads = {i: t.head for i, t in enumerate(layers) if isinstance(t, Table) and t.head is not None}
    for table, head in heads.items():
        if not any(offer.form.is_shareable and offer.loss for offer in _probed(offers[head])):
            offers[table] = [offer for offer in offers[table] if offer.form != SHARED]
    offers = _with_losses(bench, answers, offers)
    return Study(Knapsack(offers, _float_weights(bench), links, heads), seconds)


def _seconds(
    layer: Layer, forms: Sequence[Form], times: Mapping[str, Times]
) -> dict[Form, dict[str, float]]:
    """For each form that the target can run, its time in each workload."""
    return {
        form: {
            name: own[str(form.bare)] + layer.overhead_steps(form) * own[OVERHEAD]
            for name, own in times.items()
        }
        for form in (FLOAT, *forms)
        if all(str(form.bare) in own for own in times.values())
    }


def _weighted(bench: Workbench, by_workload: Mapping[str, float]) -> float:
    return sum(load.weight * by_workload[load.name] for load in bench.workloads)


def _links(bench: Workbench, times: Sequence[Mapping[str, Times]]) -> list[Link]:
    upstream, links = upstream_convs(bench.layers), []
    downstream = defaultdict(list)
    for index, others in upstream.items():
        for other in others:
            downstream[other].append(index)
    for index, layer in enumerate(bench.layers):
        if isinstance(layer, Conv):
            entry_s = _weighted(bench, {name: own[OVERHEAD] for name, own in times[index].items()})
            links.append(Link(index, tuple(upstream.get(index, ())), entry_s))
            links.append(Link(index, tuple(downstream[index]), entry_s * bench.growth[index]))
    return links


def _offers(
    bench: Workbench,
    index: int,
    seconds: Mapping[Form, Mapping[str, float]],
    totals: Mapping[str, float],
    links: Sequence[Link],
    allowed: Allowed,
) -> list[Offer]:
    """List float, then the forms worth having. Here `loss` is still the layer's local error."""
    layer, offers = bench.layers[index], []
    float_s = _weighted(bench, seconds[FLOAT])
    for form in (form for form in seconds if form != FLOAT):
        form_s, margin = _weighted(bench, seconds[form]), 1 + _TIMING_NOISE
        if form.bare == FLOAT:
            offers.append(Offer(form, form_s, layer.size_bytes(form)))
            continue
        if isinstance(layer, Conv) and form == STATIC:  # it was timed with both conversions
            alone_s = max(form_s - sum(x.seconds for x in links if x.layer == index), form_s / 5)
            form_s, margin = alone_s, margin * alone_s / (form_s or 1)
        elif margin * form_s >= float_s and not (allowed.for_size and form.bits < 8):
            continue
        delays = (
            (margin * seconds[form][name] - seconds[FLOAT][name]) / (total or 1)
            for name, total in totals.items()
        )
        offers.append(Offer(form, form_s, layer.size_bytes(form), delays=tuple(delays)))
    errors = layer.local_errors([o.form for o in offers], bench.seen[index]) if offers else {}
    if errors:
        offers = [replace(o, loss=errors[o.form]) for o in offers if math.isfinite(errors[o.form])]
        offers = [offer for offer in offers if not any(_beats(other, offer) for other in offers)]
    return [Offer(FLOAT, float_s, 0), *offers]


def _beats(first: Offer, second: Offer) -> bool:
    """Whether `first` is better, and can take the place of `second` in any choice."""

    def traits(offer: Offer) -> tuple[Any, ...]:
        form, is_slow = offer.form, max(offer.delays, default=0) > 0
        limits = form.since or "", not form.is_shareable, is_slow, form.bare != FLOAT
        return offer.seconds, offer.size_bytes, offer.loss, *limits

    a, b = traits(first), traits(second)
    return a != b and all(x <= y for x, y in zip(a, b, strict=True))


def _probed(offers: Sequence[Offer]) -> list[Offer]:
    """The offers whose losses are large enough to measure."""
    return [offer for offer in offers if offer.form not in (FLOAT, STORED_16)]


def _with_losses(
    bench: Workbench, answers: Answers, offers: Sequence[Sequence[Offer]]
) -> list[list[Offer]]:
    """Run the model with one layer changed at a time, and see how far its outputs move.

    Of a layer whose own errors are known, only the likeliest form is run. The loss of each other
    form is taken to be in proportion to its error.
    """
    probed = [_probed(own) for own in offers]
    anchors = {i: _anchor(own) for i, own in enumerate(probed) if any(o.loss for o in own)}
    options = [
        (index, offer.form)
        for index, own in enumerate(probed)
        for offer in ([anchors[index]] if index in anchors else own)
    ]
    losses = dict(zip(options, _probe(bench, answers, options), strict=True))

    def loss(index: int, offer: Offer) -> float:
        if offer.form == STORED_16:
            return _LOSS_OF_16_BITS * min((loss(index, o) for o in probed[index]), default=1.0)
        if anchor := anchors.get(index):
            return losses[index, anchor.form] * offer.loss / anchor.loss
        return losses[index, offer.form]

    return [
        [own[0], *(replace(offer, loss=loss(index, offer)) for offer in own[1:])]
        for index, own in enumerate(offers)
    ]


def _anchor(offers: Sequence[Offer]) -> Offer:
    """Pick the form to probe: a likely choice, whose weights a tied table can share."""
    offers = [offer for offer in offers if offer.loss]
    offers = [offer for offer in offers if offer.form.is_shareable] or offers
    least = min(offer.loss for offer in offers)
    sound = [offer for offer in offers if offer.loss <= _LINEAR_RANGE * least]
    fastest = min(offer.seconds for offer in sound)
    return min((o for o in sound if o.seconds <= 1.15 * fastest), key=lambda offer: offer.loss)


def _probe(bench: Workbench, answers: Answers, options: Sequence[tuple[int, Form]]) -> list[float]:
    """Measure each option's loss. A slow model runs several at once, and splits their loss."""
    if not options:
        return []
    run, switches = bench.open_switched(options)
    runs = max(int(_PROBING_S / answers.run_s), 8)
    samples = min(max(runs // len(options), 2), MOST_SAMPLES_A_PROBE)
    by_form: dict[bool, list[int]] = defaultdict(list)  # two forms of a layer are never together
    for number, (_, form) in enumerate(options):
        by_form[form == STORED].append(number)
    together = math.ceil(len(options) * samples / runs)
    losses: dict[int, Array] = {}
    for numbers in by_form.values():
        for group in (numbers[i : i + together] for i in range(0, len(numbers), together)):
            report_progress(f"measuring the loss of form {len(losses) + 1} of {len(options)}")
            state = {name: np.array(number in group) for number, name in enumerate(switches)}

            def run_group(feeds: Mapping[str, Any], state: Mapping[str, Any] = state) -> Any:
                return run({**feeds, **state})

            found = np.clip(answers.estimate_losses(run_group, samples), _LEAST_LOSS, 1.0)
            losses |= dict.fromkeys(group, found / len(group))
    return _blend(np.array([losses[number] for number in range(len(options))]))


def _blend(losses: Array) -> list[float]:
    """Combine the losses by several measures (the columns) into one for each option (the rows).

    The worst measure alone is noisy on a few samples. So each measure is scaled by its median ratio
    to the worst, and their mean is averaged with the worst. A measure is left out of the mean for a
    layer that does not affect its output.
    """
    worst = losses.max(1, keepdims=True)
    reaches = (losses == worst) | (losses > np.maximum(_FAINT * worst, _LEAST_LOSS))
    ratios = zip((worst / losses).T, reaches.T, strict=True)
    scales = [np.median(ratio[rows]) if rows.any() else 0 for ratio, rows in ratios]
    mean = np.mean(losses * scales, axis=1, where=reaches)
    return [float(loss) for loss in np.minimum((worst[:, 0] + mean) / 2, 1.0)]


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
