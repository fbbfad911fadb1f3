"""The choice that was made for one model, to be tried first on the next of its architecture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphmill.plugins.quantize.layers import FLOAT, Allowed, Form
from graphmill.plugins.quantize.search import AIM
from graphmill.plugins.quantize.workbench import Workbench

_MOST_CHANGE = 2.0
"""If a model loses this many times more or less than the earlier one, other forms may suit it."""


@dataclass(frozen=True)
class Precedent:
    forms: Sequence[Form]
    loss: float
    """What the earlier model's search measured."""
    advice: str

    def is_on_offer(self, bench: Workbench, allowed: Allowed) -> bool:
        """Whether this model may take the same forms."""
        if len(self.forms) != len(bench.layers):
            return False
        for index, (layer, form) in enumerate(zip(bench.layers, self.forms, strict=True)):
            if form == FLOAT:
                continue
            if not bench.is_calibrated(index) or form not in layer.forms(allowed):
                return False
            errors = layer.local_errors([form], bench.seen[index]) if form.has_fixed_range else {}
            if math.inf in errors.values():  # this model's samples cannot bound the range
                return False
        return True

    def accepts(self, loss: float, max_loss: float) -> bool:
        """Whether a model that loses this much by the forms should keep them."""
        return self.loss / _MOST_CHANGE <= loss <= min(self.loss * _MOST_CHANGE, AIM * max_loss)
