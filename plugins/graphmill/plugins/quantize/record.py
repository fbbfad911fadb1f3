"""The `.quantize.json` file: what was measured and chosen, so that it can be read and repeated."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from pydantic import BaseModel, ValidationError

from graphmill.engine import ModelError, machine
from graphmill.plugins.quantize.layers import Form, Layer
from graphmill.plugins.quantize.search import BudgetSearch
from graphmill.plugins.quantize.study import Study

SUFFIX = ".quantize.json"
VERSION = 1


class _Chosen(BaseModel):
    layer: str
    chosen: Form


class _ChoiceFile(BaseModel):
    version: int
    layers: list[_Chosen]


def write_record(study: Study, search: BudgetSearch, forms: Sequence[Form]) -> str:
    layers = [
        {
            "layer": layer.name,
            "chosen": asdict(form),
            "offers": [
                {
                    "form": str(offer.form),
                    "seconds": {name: round(s, 9) for name, s in seconds[offer.form].items()},
                    "bytes": offer.size_bytes,
                    "loss": float(f"{offer.loss:.3g}"),
                }
                for offer in offers
            ],
        }
        for layer, form, offers, seconds in zip(
            search.bench.layers, forms, study.problem.offers, study.seconds, strict=True
        )
    ]
    steps = [
        {"allowance": s.allowance, "predicted_loss": s.predicted_loss, "loss": min(s.loss, 1.0)}
        for s in search.steps
    ]
    return json.dumps({"version": VERSION, **machine(), "steps": steps, "layers": layers}) + "\n"


def read_forms(path: str, layers: Sequence[Layer], offered: Sequence[Sequence[Form]]) -> list[Form]:
    """The forms that a record chose, which must be among those `offered` to the same layers."""
    try:
        record = _ChoiceFile.model_validate_json(Path(path).read_bytes())
    except OSError as error:
        raise ModelError(f"quantize.repeat: {path} cannot be read: {error.strerror}") from None
    except ValidationError:
        raise ModelError(f"quantize.repeat: {path} is not a {SUFFIX} file") from None
    if record.version != VERSION:
        raise ModelError(f"quantize.repeat: {path} was written by a newer Graphmill")
    if [entry.layer for entry in record.layers] != [layer.name for layer in layers]:
        raise ModelError(f"quantize.repeat: {path} lists other layers than this model has")
    for entry, forms in zip(record.layers, offered, strict=True):
        if entry.chosen not in forms:
            raise ModelError(
                f"quantize.repeat: these settings do not offer {entry.layer} as {entry.chosen}"
            )
    return [entry.chosen for entry in record.layers]
