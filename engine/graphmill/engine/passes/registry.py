"""The plugin host: hooks, and the registry of what plugins offer."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.engine.passes.discovery import BUILT_IN, FoundPlugin, find_plugins
from graphmill.engine.passes.functions import PassFunction, as_pass, with_options
from graphmill.engine.settings import PHASES, Options, Phase

if TYPE_CHECKING:
    from onnx_ir.passes import PassBase

    from graphmill.engine.model.operators import OperatorFacts
    from graphmill.engine.rewrite.rule import Rule
    from graphmill.engine.runtime.target import Target
    from graphmill.engine.samples.readers import SampleReader
    from graphmill.engine.shapes.site import ShapeRule

API_VERSION = 1
"""What a plugin's `GRAPHMILL_API` must be, if it has one."""

hookspec = pluggy.HookspecMarker("graphmill")

_NAME = re.compile(r"\w[\w-]*", re.ASCII)  # dots and commas would split it on a command line
_METRIC_NAME = re.compile(r"[a-z][a-z0-9_]*")
_NOT_THE_PLUGIN = ("graphmill.", "pluggy.", "importlib", "pydantic.", "typing")


class Hooks:
    """What a plugin may implement."""

    @hookspec
    def register_passes(self, registry: Registry) -> None:
        """Add passes, rules, gates and metrics to `registry`."""

    @hookspec
    def register_shape_rules(self) -> Mapping[str, ShapeRule] | None:
        """Return shape rules by operator: `Op`, or `domain.Op` outside the standard domain."""

    @hookspec
    def register_sharding_rules(self) -> Mapping[str, Any] | None:
        """Return the layout plugin's factor rules by operator, named as for shape rules."""

    @hookspec
    def register_operator_facts(self) -> Mapping[str, OperatorFacts] | None:
        """Return `OperatorFacts` for operators outside the standard, named as for shape rules."""

    @hookspec
    def register_targets(self) -> Mapping[str, type[Target]] | None:
        """Return subclasses of `Target` by the name that `--target` takes."""

    @hookspec
    def register_stores(self) -> Mapping[str, Any] | None:
        """Return, by the scheme of an address, a function that opens a store there."""

    @hookspec
    def register_sample_readers(self) -> Mapping[str, SampleReader] | None:
        """Return, by a file's suffix in small letters, a function that reads its requests."""

    @hookspec
    def register_commands(self) -> Mapping[str, Any] | None:
        """Return click commands by name, which become subcommands of `graphmill`."""


HOOKS = [name for name in vars(Hooks) if name.startswith("register_")]


@dataclass(frozen=True)
class Pass:
    """A registered pass."""

    name: str
    plugin: str
    summary: str
    run: Callable[[Any, Any], Any]
    """Takes the context and the options."""
    options: type[Options]
    edits: bool
    repeatable: bool
    needs: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    phase: Phase = "exact"


@dataclass(frozen=True)
class Gate:
    """A registered gate."""

    name: str
    plugin: str
    summary: str
    judge: Callable[[Any, Any], Any]
    options: type[Options]
    phases: tuple[Phase, ...]
    """It judges the candidates of these phases."""


@dataclass
class Plugin:
    """What one plugin offers. The registry takes all of it or none."""

    name: str
    version: str
    origin: str
    passes: dict[str, Pass] = field(default_factory=dict)
    forms: tuple[Rule, ...] = ()
    gates: dict[str, Gate] = field(default_factory=dict)
    metrics: dict[str, str] = field(default_factory=dict)
    shape_rules: Mapping[str, ShapeRule] = field(default_factory=dict)
    sharding_rules: Mapping[str, Any] = field(default_factory=dict)
    operator_facts: Mapping[str, OperatorFacts] = field(default_factory=dict)
    targets: Mapping[str, type[Target]] = field(default_factory=dict)
    stores: Mapping[str, Any] = field(default_factory=dict)
    sample_readers: Mapping[str, SampleReader] = field(default_factory=dict)
    commands: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_built_in(self) -> bool:
        return self.origin == BUILT_IN

    @property
    def is_installed(self) -> bool:
        return self.is_built_in or self.origin.startswith("package ")

    def claims(self) -> dict[tuple[str, str], str]:
        """The kind of thing that each name stands for, by namespace and name."""
        rules = [rule.name for step in self.passes.values() for rule in step.rules]
        rules += [form.name for form in self.forms]
        return {
            # `--skip` takes rules and passes alike, and `--set` passes and gates.
            **{("chain", name): "rule" for name in rules},
            **{("chain", name): "pass" for name in self.passes},
            **{("chain", name): "gate" for name in self.gates},
            **{("target", name): "target" for name in self.targets},
            **{("store", name): "store" for name in self.stores},
            **{("command", name): "command" for name in self.commands},
            **{("metric", name): "metric" for name in self.metrics},
        }


@dataclass
class Registry:
    """Everything that the loaded plugins offer."""

    passes: dict[str, Pass] = field(default_factory=dict)
    gates: dict[str, Gate] = field(default_factory=dict)
    metrics: dict[str, str] = field(default_factory=dict)
    """Help text by metric name."""
    plugins: dict[str, Plugin] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    """A line for each plugin that was left out."""
    _loading: Plugin = field(default_factory=lambda: Plugin("", "", ""))

    def transform(
        self,
        name: str,
        function: PassFunction | PassBase,
        *,
        needs: Sequence[str] = (),
        once: bool = False,
        phase: Phase = "exact",
    ) -> None:
        """Register `function(ctx[, options])`, which edits the model and counts its edits.

        It is repeated with its neighbours in the chain until nothing changes, unless `once`.
        `needs` names passes that must come earlier in the chain. An onnx-ir pass will do too.
        """
        self._add_function(name, function, needs, phase, edits=True, repeatable=not once)

    def analysis(
        self, name: str, function: PassFunction | PassBase, *, needs: Sequence[str] = ()
    ) -> None:
        """Register `function(ctx[, options])`, which runs once and leaves the graph as it is."""
        self._add_function(name, function, needs, "exact", edits=False, repeatable=False)

    def rules(
        self,
        name: str,
        rules: Iterable[Rule],
        summary: str,
        *,
        options: type[Options] = Options,
        needs: Sequence[str] = (),
        once: bool = False,
        phase: Phase = "exact",
    ) -> None:
        """Register a pass that applies `rules`; where several match, the earliest wins."""
        listed = _listed_rules(name, rules)

        def run(ctx: Any, values: Options) -> None:
            ctx.rewrite(listed, values)

        plugin, earlier = self._loading.name, _listed(needs)
        self._add(Pass(name, plugin, summary, run, options, True, not once, earlier, listed, phase))

    def forms(self, rules: Iterable[Rule]) -> None:
        """Offer rules to the pass `lower`, which keeps each only where it measures faster."""
        self._loading.forms += _listed_rules("lower", rules)

    def gate(
        self,
        name: str,
        function: PassFunction,
        *,
        phases: Sequence[Phase] = ("exact", "lossy", "lower"),
    ) -> None:
        """Register `function(trial[, options])`, which returns its `Judgement` of a candidate."""
        judge, options = with_options(f"gate {name}", "trial", function)
        _check(name, options, judged := _listed(phases))
        gate = Gate(name, self._loading.name, _summary(function), judge, options, judged)
        if self._loading.gates.setdefault(name, gate) is not gate:
            raise ConfigError(f"gate {name} is registered twice")

    def metric(self, name: str, help_text: str) -> None:
        """Declare a number that passes report per model, exported as `graphmill_NAME`."""
        if not _METRIC_NAME.fullmatch(name):
            raise ConfigError(f"metric {name!r} needs a name of small letters, digits and _")
        self._loading.metrics[name] = help_text

    @property
    def versions(self) -> dict[str, str]:
        return {name: plugin.version for name, plugin in self.plugins.items()}

    def find(self, name: str) -> Pass:
        if name not in self.passes:
            unknown = unknown_name("pass", name, self.passes)
            raise ConfigError(" ".join([str(unknown), *(f"({fault})" for fault in self.faults)]))
        return self.passes[name]

    def owner_of_form(self, name: str | None) -> str | None:
        """The plugin that offers the form of this name."""
        return next(
            (p.name for p in self.plugins.values() for f in p.forms if f.name == name), None
        )

    def shape_rules(self) -> dict[str, ShapeRule]:
        """For each operator the last plugin wins, as for sharding rules."""
        return {op: rule for p in self.plugins.values() for op, rule in p.shape_rules.items()}

    def sharding_rules(self) -> dict[str, Any]:
        """The sharding rules of all plugins. For each operator the last plugin wins."""
        return {op: rule for p in self.plugins.values() for op, rule in p.sharding_rules.items()}

    def operator_facts(self) -> dict[str, OperatorFacts]:
        return {op: fact for p in self.plugins.values() for op, fact in p.operator_facts.items()}

    def targets(self) -> dict[str, type[Target]]:
        return {name: kind for p in self.plugins.values() for name, kind in p.targets.items()}

    def stores(self) -> dict[str, Any]:
        return {name: store for p in self.plugins.values() for name, store in p.stores.items()}

    def sample_readers(self) -> dict[str, SampleReader]:
        """For each suffix the last plugin wins."""
        return {end: read for p in self.plugins.values() for end, read in p.sample_readers.items()}

    def commands(self) -> dict[str, Any]:
        return {name: made for p in self.plugins.values() for name, made in p.commands.items()}

    def _add_function(
        self,
        name: str,
        function: PassFunction | PassBase,
        needs: Sequence[str],
        phase: Phase,
        edits: bool,
        repeatable: bool,
    ) -> None:
        run, options = as_pass(name, function)
        plugin, summary, earlier = self._loading.name, _summary(function), _listed(needs)
        self._add(Pass(name, plugin, summary, run, options, edits, repeatable, earlier, (), phase))

    def _add(self, new: Pass) -> None:
        _check(new.name, new.options, [new.phase])
        if self._loading.passes.setdefault(new.name, new) is not new:
            raise ConfigError(f"pass {new.name} is registered twice")

    def _load(self, found: FoundPlugin) -> None:
        if taken := self.plugins.get(found.name):
            raise ConfigError(f"its name is taken by another plugin ({taken.origin})")
        hooks = _hooks_of(found.load())
        new = self._loading = Plugin(found.name, found.version, found.origin)
        hooks.register_passes(registry=self)
        new.shape_rules = dict(*hooks.register_shape_rules())
        new.sharding_rules = dict(*hooks.register_sharding_rules())
        new.operator_facts = dict(*hooks.register_operator_facts())
        new.targets = dict(*hooks.register_targets())
        new.stores = dict(*hooks.register_stores())
        new.sample_readers = dict(*hooks.register_sample_readers())
        new.commands = dict(*hooks.register_commands())
        claims = new.claims()
        for other in self.plugins.values():
            for key, kind in other.claims().items():
                if key in claims:
                    raise ConfigError(
                        f"its {claims[key]} {key[1]!r} clashes with a {kind} of plugin "
                        f"{other.name}; rename it"
                    )
        self.plugins[new.name] = new
        self.passes |= new.passes
        if lower := self.passes.get("lower"):
            forms = tuple(form for plugin in self.plugins.values() for form in plugin.forms)
            self.passes["lower"] = replace(lower, rules=forms)
        self.gates |= new.gates
        self.metrics |= new.metrics


def _listed(names: Sequence[Any]) -> tuple[Any, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _listed_rules(name: str, rules: Iterable[Rule]) -> tuple[Rule, ...]:
    for rule in (listed := tuple(rules)):
        if not hasattr(rule, "patterns"):
            raise ConfigError(f"pass {name} lists something that `rule` has not made into a rule")
        _check(rule.name, Options, [])
    return listed


def _summary(function: object) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def _check(name: str, options: Any, phases: Sequence[str]) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(f"the name {name!r} may have only letters, digits, - and _")
    if not (isinstance(options, type) and issubclass(options, Options)):
        raise ConfigError(f"the options of {name} must be typed as an Options class")
    if unknown := [phase for phase in phases if phase not in PHASES]:
        raise unknown_name("phase", unknown[0], PHASES)


def _hooks_of(plugin: object) -> pluggy.HookRelay:
    """Give each plugin a manager of its own, so that an error can be traced to one plugin."""
    if (wanted := getattr(plugin, "GRAPHMILL_API", API_VERSION)) != API_VERSION:
        raise ConfigError(f"it wants plugin API {wanted!r}, and this Graphmill has {API_VERSION}")
    manager = pluggy.PluginManager("graphmill")
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    marked = [caller.name for caller in manager.get_hookcallers(plugin) or ()]
    if misspelt := [name for name in marked if name not in HOOKS]:
        raise unknown_name("hook", misspelt[0], HOOKS)
    if unmarked := [name for name in HOOKS if hasattr(plugin, name) and name not in marked]:
        raise ConfigError(f"{unmarked[0]} lacks the decorator @hookimpl")
    if not marked:
        raise ConfigError(f"it implements none of the hooks {', '.join(HOOKS)}")
    return manager.hook


def _reason(error: BaseException) -> str:
    """Describe an error in one line, with the place in the plugin's code that raised it."""
    text = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
    places = [
        f" at {Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(_NOT_THE_PLUGIN)
    ]
    return " ".join(text.split()) + "".join(places[-1:])


def load_plugins(
    extra: Mapping[str, object] | None = None, *, files: Iterable[str | Path] = ()
) -> Registry:
    """Load the installed plugins, those in `files` (wheels and modules), and `extra` by name.

    A faulty plugin is left out and listed in `faults`; one in `extra` raises instead.
    """
    registry = Registry()
    for found in find_plugins(files):
        try:
            registry._load(found)
        except (Exception, SystemExit) as error:  # whatever a plugin does, the others must work
            about = f"plugin {found.name} ({found.origin})"
            registry.faults.append(f"{about} is left out: {_reason(error)}")
    for name, plugin in (extra or {}).items():
        version = getattr(plugin, "__version__", "0")
        registry._load(FoundPlugin(name, version, "the caller", lambda: plugin))  # noqa: B023
    return registry
