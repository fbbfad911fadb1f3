"""Saying why a rule did not fire on a node: which part of its pattern or which guard fails."""

import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import onnx_ir as ir

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.engine.model.graphs import op_name
from graphmill.engine.model.operators import is_commutative
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.passes.registry import Registry
from graphmill.engine.rewrite.builder import Builder
from graphmill.engine.rewrite.pattern import Bindings, Call, Either, Pattern, Var, Where, op
from graphmill.engine.rewrite.rule import Rule, rule
from graphmill.engine.settings import MATH_LEVELS, Settings, parse_options, stage_names
from graphmill.engine.shapes.site import Unknown

_REFUSED = (
    "the rule gave a replacement that the rewriter refused. It changes nothing, would grow the "
    "file past its limit, leaves another output of the node in use, or depends on the node itself"
)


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
    if owner.name == "lower":  # a form is explained whether or not it is faster
        settings = settings.model_copy(
            update={"options": {"lower": {"forms": [name]}} | settings.options}
        )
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
    nothing = (
        f"no node {node!r} is left"
        if node
        else "no node is left with the operator that the rule begins at"
    )
    return [f"{name} fired {fired} time(s)", *(lines or [nothing])]


class Reason(NamedTuple):
    progress: int
    """How much of the rule matched. Of several reasons, the one that got furthest is shown."""
    text: str


_MATCHED = 1000  # more than the parts of any pattern


def reasons(b: Builder, rule: Rule) -> Iterator[Reason]:
    """For each way in which `b.node` could be a root of `rule`, why the rule declines."""
    for side, pattern in enumerate(rule.patterns):
        if op_name(b.node) not in (pattern.roots() or (op_name(b.node),)):
            continue
        if matches := [*rule.matches(b, side)]:
            yield from (Reason(_MATCHED, _failed_guard(b, rule, found)) for _, found in matches)
        else:
            alone = Reason(_MATCHED - 1, "no later node matches the rule's other pattern")
            yield _mismatch(b, pattern, b.result, {}) or alone


def _mismatch(b: Builder, pattern: Pattern, value: ir.Value, found: Bindings) -> Reason | None:
    if next(pattern.match(b, value, found), None) is not None:
        return None
    match pattern:
        case Var(name=name) if found.get(name, value) is not value:
            return Reason(1, f"the capture {name} is {found[name].name!r}, but also {value.name!r}")
        case Var(name=name, inner=Pattern() as inner):
            return _mismatch(b, inner, value, {**found, name: value})
        case Where(test=test, wanted=wanted):
            code = getattr(test, "__code__", None)
            place = f" at {_place(code, code.co_firstlineno)}" if code else ""
            return Reason(
                0, f"{value.name!r} " + (f"is not {wanted}" if wanted else f"fails the test{place}")
            )
        case Either(options=options):
            return max(filter(None, (_mismatch(b, option, value, found) for option in options)))
        case Call():
            return _call_mismatch(b, pattern, value, found)
    return Reason(0, f"{value.name!r} does not match")


def _call_mismatch(b: Builder, call: Call, value: ir.Value, found: Bindings) -> Reason:
    node, wanted = value.producer(), " or ".join(sorted(call.ops)) or "any node"
    if node is None or value.index() or (call.ops and op_name(node) not in call.ops):
        actual = f"output {value.index()} of {op_name(node)}" if node else "an input or a weight"
        text = f"{value.name!r} is {actual}, where the pattern has {wanted}"
        return Reason(1 if node else 0, text)
    about = f"the {op_name(node)} that gives {value.name!r}"
    try:
        found = call.match_attributes(b.site(node), found)
    except Unknown as error:
        return Reason(2, f"{about} {str(error) or 'has a setting that is not constant'}")
    orders = (
        [node.inputs, node.inputs[::-1]] if is_commutative(node, b.operators) else [node.inputs]
    )
    return max(_input_mismatch(b, about, call.inputs, order, found) for order in orders)


def _input_mismatch(
    b: Builder,
    about: str,
    patterns: Sequence[Pattern],
    values: Sequence[ir.Value | None],
    found: Bindings,
) -> Reason:
    progress = 3
    for index, pattern in enumerate(patterns):
        if index >= len(values) or (value := values[index]) is None:
            return Reason(progress, f"{about} lacks input {index}")
        if reason := _mismatch(b, pattern, value, found):
            return Reason(progress + reason.progress, reason.text)
        found = next(pattern.match(b, value, found))
        progress += 4 if pattern.roots() else 1
    return Reason(progress, f"{about} takes an attribute from its function's caller")


def _failed_guard(b: Builder, rule: Rule, found: Bindings) -> str:
    """Run the rule's functions, and find the line at which they give up."""
    watched = {getattr(function, "__code__", None) for function in (rule.when, rule.to)}
    returns = []

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event == "return" and frame.f_code in watched:
            returns.append(_place(frame.f_code, frame.f_lineno))

    profiler = sys.getprofile()
    sys.setprofile(watch)
    try:
        replacement = rule.apply(b, found)
    except Unknown as error:
        frames = [*traceback.walk_tb(error.__traceback__)]
        own = [
            (f, line) for f, line in frames if "graphmill.engine." not in f.f_globals["__name__"]
        ]
        frame, line = (own or frames)[-1]
        return f"the pattern matches, but this is false or not proved: {_place(frame.f_code, line)}"
    finally:
        sys.setprofile(profiler)
    if replacement is None:
        return f"the pattern matches, but the rule declines at {''.join(returns[-1:])}"
    return _REFUSED


def _place(code: CodeType, line: int) -> str:
    text = linecache.getline(code.co_filename, line).strip()
    return f"{Path(code.co_filename).name}:{line}: {text}"
