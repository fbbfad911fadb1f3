"""The `.quantize.json` file: what was measured and chosen, so that it can be read and repeated."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from pydantic import BaseModel, ValidationError

from graphmill.engine import ModelError
from graphmill.plugins.quantize.layers import FLOAT, Form, Layer
from graphmill.plugins.quantize.search import TriedChoice
from graphmill.plugins.quantize.solver import Offer
from graphmill.plugins.quantize.study import Study
from graphmill.plugins.quantize.workbench import Workbench

SUFFIX = ".quantize.json"
VERSION = 2
"""Version 1 has fewer forms, and lists no layer that can only have its weights stored."""


class _Chosen(BaseModel):
    layer: str
    chosen: Form


class _ChoiceFile(BaseModel):
    version: int
    layers: list[_Chosen]


def write_record(
    bench: Workbench,
    forms: Sequence[Form],
    study: Study | None = None,
    tried: Sequence[TriedChoice] = (),
) -> str:
    """Without a `study`, the forms came from another model, and no offer was measured."""
    measured = zip(study.problem.offers, study.seconds, strict=True) if study else ()
    offers = [[_as_json(o, seconds[o.form]) for o in own] for own, seconds in measured]
    layers = [
        {"layer": layer.name, "chosen": asdict(form), "offers": offers[index] if study else []}
        for index, (layer, form) in enumerate(zip(bench.layers, forms, strict=True))
    ]
    steps = [
        {"allowance": s.allowance, "predicted_loss": s.predicted_loss, "loss": s.loss}
        for s in tried
    ]
    weights = {load.name: load.weight for load in bench.workloads}
    head = {"version": VERSION, **bench.target.machine(), "workloads": weights}
    return json.dumps({**head, "steps": steps, "layers": layers}) + "\n"


def _as_json(offer: Offer, seconds: Mapping[str, float]) -> dict[str, object]:
    return {
        "form": str(offer.form),
        "seconds": {name: round(s, 9) for name, s in seconds.items()},
        "bytes": offer.size_bytes,
        "loss": float(f"{offer.loss:.3g}"),
    }


def read_forms(
    path: Path, layers: Sequence[Layer], offered: Sequence[Sequence[Form]]
) -> list[Form]:
    """The forms that a record chose, which must be among those `offered` to the same layers."""
    try:
        record = _ChoiceFile.model_validate_json(path.read_bytes())
    except OSError as error:
        raise ModelError(f"quantize.repeat: {path} cannot be read: {error.strerror}") from None
    except ValidationError:
        raise ModelError(f"quantize.repeat: {path} is not a {SUFFIX} file") from None
    if record.version > VERSION:
        raise ModelError(f"quantize.repeat: {path} was written by a newer Graphmill")
    entries, forms = deque(record.layers), []
    for layer in layers:
        if entries and entries[0].layer == layer.name:
            forms.append(entries.popleft().chosen)
        elif record.version == 1:
            forms.append(FLOAT)
    if entries or len(forms) < len(layers):
        raise ModelError(f"quantize.repeat: {path} lists other layers than this model has")
    for layer, form, own in zip(layers, forms, offered, strict=True):
        if form not in own:
            raise ModelError(f"quantize.repeat: these settings do not offer {layer.name} as {form}")
    return forms
