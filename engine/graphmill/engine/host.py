"""The plugin host: hooks, discovery, and the registry of what plugins offer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import TYPE_CHECKING, Any, get_type_hints

import pluggy

from graphmill.engine.errors import unknown_name
from graphmill.engine.settings import Options

if TYPE_CHECKING:
    from graphmill.engine.context import Context
    from graphmill.engine.rewrite.rule import Rule
    from graphmill.engine.shapes.site import ShapeRule

hookimpl = pluggy.HookimplMarker("graphmill")
hookspec = pluggy.HookspecMarker("graphmill")

PassFunction = Callable[..., Any]


class Hooks:
    """What a plugin may implement."""

    @hookspec
    def register_passes(self, registry: Registry) -> None:
        """Add passes, rules and metrics to `registry`."""

    @hookspec
    def register_shape_rules(self) -> Mapping[str, ShapeRule] | None:
        """Return shape rules by operator: `Op`, or `domain.Op` outside the standard domain."""

    @hookspec
    def register_sharding_rules(self) -> Mapping[str, Any] | None:
        """Return the layout plugin's factor rules by operator, named likewise."""


@dataclass(frozen=True)
class Pass:
    """A registered pass."""

    name: str
    plugin: str
    summary: str
    run: Callable[[Context, Any], Any]
    options: type[Options]
    edits: bool
    repeatable: bool
    needs: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()


@dataclass
class Registry:
    """Everything that the loaded plugins offer."""

    passes: dict[str, Pass] = field(default_factory=dict)
    metrics: dict[str, str] = field(default_factory=dict)
    """Help text by metric name."""
    versions: dict[str, str] = field(default_factory=dict)
    """Version by plugin name."""
    _manager: pluggy.PluginManager = field(
        default_factory=lambda: pluggy.PluginManager("graphmill")
    )
    _plugin: str = ""

    def transform(
        self, name: str, function: PassFunction, *, needs: Sequence[str] = (), once: bool = False
    ) -> None:
        """Register `function(ctx[, options])`, which edits the model and counts its edits.

        It is repeated with its neighbours in the chain until nothing changes, unless `once`.
        `needs` names passes that must come earlier in the chain.
        """
        self._add_function(name, function, needs, edits=True, repeatable=not once)

    def analysis(self, name: str, function: PassFunction, *, needs: Sequence[str] = ()) -> None:
        """Register `function(ctx[, options])`, which runs once and leaves the graph as it is."""
        self._add_function(name, function, needs, edits=False, repeatable=False)

    def rules(
        self, name: str, rules: Iterable[Rule], summary: str, *, options: type[Options] = Options
    ) -> None:
        """Register a pass that applies `rules`; where several match, the earliest wins."""
        listed = tuple(rules)

        def run(ctx: Context, values: Options) -> None:
            ctx.rewrite(listed, values)

        self._add(Pass(name, self._plugin, summary, run, options, True, True, rules=listed))

    def metric(self, name: str, help_text: str) -> None:
        """Declare a number that passes report per model, exported as `graphmill_NAME`."""
        self.metrics[name] = help_text

    def find(self, name: str) -> Pass:
        if name not in self.passes:
            raise unknown_name("pass", name, self.passes)
        return self.passes[name]

    def shape_rules(self) -> dict[str, ShapeRule]:
        return _merged(self._manager.hook.register_shape_rules())

    def sharding_rules(self) -> dict[str, Any]:
        return _merged(self._manager.hook.register_sharding_rules())

    def _add_function(
        self, name: str, function: PassFunction, needs: Sequence[str], edits: bool, repeatable: bool
    ) -> None:
        _, *rest = inspect.signature(function).parameters
        options = get_type_hints(function)[rest[0]] if rest else Options
        run = function if rest else lambda ctx, _: function(ctx)
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        self._add(Pass(name, self._plugin, summary, run, options, edits, repeatable, tuple(needs)))

    def _add(self, new: Pass) -> None:
        if old := self.passes.get(new.name):
            raise ValueError(f"pass {new.name!r} is already registered by {old.plugin}")
        self.passes[new.name] = new

    def _load(self, name: str, plugin: object, version: str) -> None:
        self._plugin = name
        self._manager.register(plugin, name)
        for hook in self._manager.hook.register_passes.get_hookimpls():
            if hook.plugin is plugin:
                hook.function(self)
        self.versions[name] = version


def _merged(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """pluggy lists the latest plugin's answer first, and that one wins."""
    return {op: rule for table in reversed(list(tables)) for op, rule in table.items()}


def load_plugins(extra: Mapping[str, object] | None = None) -> Registry:
    """Load every plugin of the `graphmill` entry-point group, then those in `extra` by name."""
    registry = Registry()
    registry._manager.add_hookspecs(Hooks)
    for entry in sorted(metadata.entry_points(group="graphmill"), key=lambda entry: entry.name):
        registry._load(entry.name, entry.load(), entry.dist.version if entry.dist else "0")
    for name, plugin in (extra or {}).items():
        registry._load(name, plugin, getattr(plugin, "__version__", "0"))
    return registry
