"""Ask why a rule did not fire on the nodes that a chain leaves."""

from collections.abc import Callable

import onnx_ir as ir

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.engine.model.graphs import op_name
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.passes.registry import Registry
from graphmill.engine.rewrite.builder import Builder
from graphmill.engine.rewrite.explain import reasons
from graphmill.engine.rewrite.pattern import op
from graphmill.engine.rewrite.rule import rule
from graphmill.engine.settings import MATH_LEVELS, Settings, parse_options, stage_names


def explain_rule(
    load: Callable[[], ir.Model],
    name: str,
    node: str | None,
    settings: Settings,
    registry: Registry,
) -> list[str]:
    """Run the chain with the rule's pass, then give a line for each node that the rule left.

    `node` is the name of one node or of its output; without it, every possible root is explained.
    """
    owners = {known.name: step for step in registry.passes.values() for known in step.rules}
    if name not in owners:
        raise unknown_name("rule", name, owners)
    owner, lines = owners[name], list[str]()
    rules = [known for known in owner.rules if known.name == name]
    if {name, owner.name} & {*settings.skip}:
        raise ConfigError(f"rule {name} is skipped")
    if MATH_LEVELS.index(rules[0].math) > MATH_LEVELS.index(settings.math):
        return [f"{name} holds only with --math {rules[0].math}"]
    if not any(owner.name in stage_names(stage) for stage in settings.chain):
        settings = settings.model_copy(update={"chain": (*settings.chain, owner.name)})

    def ask(b: Builder) -> None:
        if node in (None, b.node.name, *(value.name for value in b.node.outputs)):
            found = [reason for known in rules for reason in reasons(b, known)]
            about = f"{op_name(b.node)} that gives {b.result.name!r}"
            if found or node:
                lines.append(
                    f"{about}: {max(found).text if found else 'it is no root of the rule'}"
                )

    outcome = run_chain(load, settings, registry)
    options = parse_options(owner.options, settings.options.get(owner.name, {}), owner.name)
    outcome.context.rewrite([rule("explain", op()(...), to=ask)], options)
    fired = sum(report.rewrites.get(name, 0) for report in outcome.reports)
    nothing = f"no node {node!r} is left" if node else "no node that could be its root is left"
    return [f"{name} fired {fired} time(s)", *(lines or [nothing])]
