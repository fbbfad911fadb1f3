"""What a pass is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from graphmill.engine.errors import unknown_name
from graphmill.engine.goal import GOALS, Goal
from graphmill.engine.model.operators import OperatorFacts
from graphmill.engine.result import Judgement, PassReport
from graphmill.engine.rewrite.driver import rewrite
from graphmill.engine.rewrite.editor import Ledger
from graphmill.engine.runtime.releases import Needs
from graphmill.engine.runtime.target import Target, for_source
from graphmill.engine.samples.dataset import Dataset, real_samples
from graphmill.engine.settings import MATH_LEVELS, Options, Settings
from graphmill.engine.shapes.inference import Shapes

if TYPE_CHECKING:
    from graphmill.engine.passes.registry import Registry
    from graphmill.engine.rewrite.rule import Rule

Runner = Callable[..., Mapping[str, Any]]
"""Takes the result's path less `.onnx`, and inputs by name; returns outputs by name.

A third parameter receives a function that opens a model file as a session, with random operators
seeded as the source's are. With a parameter `checkpoint` it can have its inner values compared.
"""


@dataclass
class Retries:
    """Lets a lossy or lowering pass try again when a gate refuses its candidate."""

    refusals: list[Judgement] = field(default_factory=list)
    """Why each earlier try on this model was refused."""
    memo: dict[str, Any] = field(default_factory=dict)
    """Lasts from try to try, so that nothing is measured twice. Key it by your pass's name."""
    is_offered: bool = False
    """Set this to say that another try would give another candidate."""


@dataclass
class Context:
    """One model on its way through the chain."""

    model: ir.Model
    """The onnx-ir model, which a transform edits in place."""
    settings: Settings
    """The user's settings."""
    registry: Registry
    """Everything that the loaded plugins offer."""
    results: dict[str, Any] = field(default_factory=dict)
    """What each earlier pass of this phase returned, by pass name."""
    retries: Retries = field(default_factory=Retries)
    """Lets a lossy or lowering pass try again."""
    _report: PassReport = field(default_factory=lambda: PassReport(name=""))
    _files: dict[str, str | bytes | ir.Model] = field(default_factory=dict)
    _runners: dict[str, Runner] = field(default_factory=dict)
    _shapes: Shapes | None = None
    _source_needs: Needs = field(default_factory=dict)
    _left_out: frozenset[str] = frozenset()

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self.model)

    @property
    def goal(self) -> Goal:
        """The user's goal."""
        return GOALS[self.settings.goal]

    @cached_property
    def target(self) -> Target:
        """The runtime that the result is for."""
        return for_source(Target.of(self.settings, self.registry), self._source_needs)

    @cached_property
    def samples(self) -> Dataset:
        """The user's real samples, which a build reads once."""
        return real_samples(self.model, self.settings)

    @cached_property
    def operators(self) -> Mapping[str, OperatorFacts]:
        """What plugins have declared of operators, by `op_name`."""
        return self.registry.operator_facts()

    @property
    def shapes(self) -> Shapes:
        """Proved types, shapes and small values. After your own edits, ask `shapes_at({})`."""
        if self._shapes is None:
            self._shapes = self.shapes_at({})
        return self._shapes

    def shapes_at(self, dims: Mapping[str, int], equal_dims: Sequence[str] = ()) -> Shapes:
        """Shapes as they are when the named input dimensions have these sizes, or are equal."""
        equal = (*self.settings.equal_dims, *equal_dims)
        return Shapes(self.model, dims, self.registry.shape_rules(), equal)

    def rewrite(self, rules: Sequence[Rule], options: Options | None = None) -> None:
        """Apply those of `rules` that the settings allow, until none matches."""
        allowed = MATH_LEVELS[: MATH_LEVELS.index(self.settings.math) + 1]
        skipped = self._left_out.union(self.settings.skip)
        active = [r for r in rules if r.math in allowed and r.name not in skipped]
        rewrite(self, active, options or Options())

    def _fork(self) -> Context:
        """A context with its own copy of the graph, on which a pass makes the same edits."""
        model = self.model.clone()
        model.meta.update(self.model.meta)
        forked = replace(
            self, model=model, _report=PassReport(name=self._report.name), _shapes=None
        )
        forked._ledger = deepcopy(self._ledger)
        return forked

    def count(self, rule: str, times: int = 1) -> None:
        """Record edits, after each complete one. A group repeats while its passes count any."""
        if times:
            self._report.rewrites[rule] = self._report.rewrites.get(rule, 0) + times

    def grow(self, size_bytes: int) -> bool:
        """Ask to make the model's file this much larger. False if that would pass its limit."""
        return self._ledger.book(size_bytes)

    def warn(self, message: str) -> None:
        """Leave a warning for the terminal and the report."""
        if message not in self._report.warnings:
            self._report.warnings.append(message)

    def select(self, option: str, patterns: Sequence[str], names: Collection[str]) -> set[str]:
        """The `names` that an option's glob patterns match. Warns of each that matches none."""
        selected = set[str]()
        for pattern in patterns:
            matched = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
            if not matched:
                self.warn(f"{self._report.name}.{option}: {pattern!r} matches nothing")
            selected.update(matched)
        return selected

    def metric(self, name: str, value: float) -> None:
        """Report this model's value of a metric that the plugin has registered."""
        if name not in self.registry.metrics:
            raise unknown_name("metric", name, self.registry.metrics)
        self._report.metrics[name] = value

    def detail(self, **data: Any) -> None:
        """Leave a little JSON data for the report.

        `title=` heads its section there, and a list of records becomes a table.
        """
        self._report.details.update(data)

    def emit(self, suffix: str, content: str | bytes | ir.Model) -> None:
        """Publish text, bytes or a model beside `NAME.onnx`, as `NAME` + `suffix`.

        The suffix may name a file in a folder: `.memory.json`, `.dir/file`.
        """
        parts = suffix.split("/")
        if not suffix.startswith(".") or parts[0] == ".onnx" or {"", ".", ".."} & set(parts):
            raise ValueError(f"{suffix!r} does not name a file beside the model")
        self._files[suffix] = content

    def verify_with(self, label: str, runner: Runner) -> None:
        """Have verification compare `runner(stem, inputs)` with the source too.

        `stem` is the result's path without `.onnx`, and inputs and outputs go by name. A third
        parameter gets a function that opens a model file with the source's random seeds. If the
        outputs are too sensitive to compare, a runner with a parameter `checkpoint` is run again
        with `checkpoint(name, value, part=None)`. That compares an inner value with the model's, or
        with `part` of it, and returns the model's to go on with.
        """
        self._runners[label] = runner
