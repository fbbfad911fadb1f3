"""Finding the ordinary samples of a source: the user's own, then generated ones that it accepts."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice

from graphmill.engine.model.protos import fits
from graphmill.engine.runtime.faults import RunError, TimedOut, Unverifiable
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.samples.dataset import Dataset
from graphmill.engine.settings import Settings
from graphmill.engine.verify.inputs.generate import Style, generate, overrides, switch_settings
from graphmill.engine.verify.inputs.roles import find_roles
from graphmill.engine.verify.inputs.sizes import SCALES, Scale, Sizer, Sizing
from graphmill.engine.verify.reference import Reference, Sample, SampleOrigin

MAX_GUESSES = 24
"""Sizings tried for one sample, for each reading of the names and each style of values."""
MAX_INPUT_BYTES = 1 << 30
_FEWEST_GIVEN, _MOST_GIVEN, _GIVEN_BUDGET_BYTES = 4, 64, 512 << 20
"""Verification follows every inner value, so a model with more weights gets fewer samples."""


class SampleSearch:
    """Adds samples to a reference. What qualifies them is left in `notes`."""

    def __init__(self, reference: Reference, settings: Settings, given: Dataset | None) -> None:
        self._given = given
        self.reference, self.notes = reference, list[str]()
        self._network, self._settings = reference.program.network, settings
        self.roles = find_roles(self._network)
        self.sizer = Sizer(self._network, self.roles, settings)
        self._styles, self._readings = list(Style), self.sizer.readings()
        self._first_error = ""

    def find_all(self) -> None:
        """Add every ordinary sample. Raises Unverifiable if there is none."""
        self.read_given()
        try:
            self._generate()
        except Unverifiable:
            if not self.reference.samples:
                raise

    def find_one(self) -> Sample | None:
        """The user's first sample that runs, or else a generated one."""
        try:
            self.read_given()
            switches = switch_settings(self._network, self.roles)
            found = (self._search(0, SCALES[0], each, self._styles) for each in switches)
            return next(iter(self.reference.samples), None) or next(filter(None, found), None)
        except Unverifiable:
            return next(iter(self.reference.samples), None)

    def read_given(self) -> None:
        if self._given is None:
            return
        network, dims = self._network, self._settings.dims
        count = min(_GIVEN_BUDGET_BYTES // (network.weight_bytes or 1), _MOST_GIVEN)
        is_data_set = self._settings.goal != "exact" or self._settings.float16
        requests = self._given.spread(max(0 if is_data_set else count, _FEWEST_GIVEN))
        self.reference.stores += len(requests)
        for request in requests:
            feeds = {name: v for name, v in request.feeds.items() if name in network.inputs}
            if not all(fits(network.inputs[name], v.shape, dims) for name, v in feeds.items()):
                continue  # a pass asks for other sizes than the build's
            if sample := self._try(feeds):
                self.reference.samples.append(sample)
            else:
                name = request.path.name
                self.notes.append(f"the source does not run on {name}: {self._first_error}")
                self._first_error = ""
        if self._given.misfits and not requests:
            self.notes.append(f"no given sample fits: {self._given.misfits[0]}")

    def _generate(self) -> None:
        found: list[Sample] = []
        for switches in switch_settings(self._network, self.roles):
            found += self._at_each_scale(switches, len(found))
        if not found:
            raise Unverifiable(f"the source runs on no input that was tried: {self._first_error}")
        sizings = [sample.origin.sizing for sample in found if sample.origin]
        if fixed := self.sizer.unvaried(sizings):
            self.notes.append(f"the source ran at only one size of {', '.join(fixed)}")
        changed = overrides(self._network)
        if changed and (overridden := self._try({**found[-1].feeds, **changed})):
            found.append(overridden)
        self.reference.samples += found

    def _at_each_scale(self, switches: dict[str, int], seed: int) -> list[Sample]:
        first, second, last = SCALES
        if not (sample := self._search(seed, first, switches, self._styles)):
            return []
        found: list[Sample | None] = [sample]
        if self.roles:
            found.append(self._search(seed + 1, second, switches, self._styles))
        if self.sizer.has_lengths:
            found.append(self._search(seed + 2, last, switches, self._styles[:1], max_guesses=2))
        return list(filter(None, found))

    def _search(
        self,
        seed: int,
        scale: Scale,
        switches: dict[str, int],
        styles: Sequence[Style],
        max_guesses: int = MAX_GUESSES,
    ) -> Sample | None:
        """The first informative sample, or else one that at least runs."""
        guesses = [
            guess
            for symbols in self._readings
            for guess in islice(self.sizer.proposals(scale, symbols), max_guesses)
        ]
        fallback = None
        for style in styles:
            if not (sample := self._first_that_runs(guesses, style, switches, seed)):
                continue
            assert sample.origin
            guesses, fallback = [sample.origin.sizing], fallback or sample
            self._readings.sort(key=lambda symbols: symbols != guesses[0].symbols)
            if self.reference.is_informative(sample):
                self._styles = sorted(self._styles, key=lambda other: other is not style)
                return sample
        return fallback

    def _first_that_runs(
        self, guesses: Iterable[Sizing], style: Style, switches: dict[str, int], seed: int
    ) -> Sample | None:
        for sizing in guesses:
            shapes = sizing.shapes()
            if 4 * sum(map(math.prod, shapes.values())) > MAX_INPUT_BYTES:
                self._first_error = self._first_error or "its inputs would take more than 1 GiB"
                continue
            feeds = generate(self._network, self.roles, shapes, style, seed, switches)
            if sample := self._try(feeds, SampleOrigin(sizing, style, switches)):
                return sample
        return None

    def _try(self, feeds: Feeds, origin: SampleOrigin | None = None) -> Sample | None:
        try:
            return self.reference.run(feeds, origin)
        except TimedOut as error:
            raise Unverifiable(f"in the source, {error}") from None
        except RunError as error:
            self._first_error = self._first_error or str(error)
            return None
