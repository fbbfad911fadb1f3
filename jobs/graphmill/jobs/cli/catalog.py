"""What a plugin offers, as plain data."""

import ast
import inspect
import textwrap
from contextlib import suppress
from itertools import pairwise
from typing import Any

from pydantic_core import to_jsonable_python

from graphmill.engine.passes.registry import Gate, Pass, Plugin
from graphmill.engine.settings import Options


def describe_plugin(plugin: Plugin) -> dict[str, Any]:
    return {
        "name": plugin.name,
        "version": plugin.version,
        "origin": plugin.origin,
        "passes": [_describe_pass(step) for step in plugin.passes.values()],
        "gates": [_describe_gate(gate) for gate in plugin.gates.values()],
        "forms": [*dict.fromkeys(form.name for form in plugin.forms)],
        "metrics": plugin.metrics,
        "shape_rules": sorted(plugin.shape_rules),
        "sharding_rules": sorted(plugin.sharding_rules),
        "operator_facts": sorted(plugin.operator_facts),
        "targets": sorted(plugin.targets),
        "sample_readers": sorted(plugin.sample_readers),
        "stores": sorted(plugin.stores),
        "commands": sorted(plugin.commands),
    }


def _describe_gate(gate: Gate) -> dict[str, Any]:
    return {"name": gate.name, "summary": gate.summary, "options": _describe_options(gate.options)}


def _describe_options(options: type[Options]) -> list[dict[str, Any]]:
    texts = _field_texts(options)
    return [
        {
            "name": name,
            "summary": field.description or texts.get(name, ""),
            "required": field.is_required(),
            "default": None
            if field.is_required()
            else to_jsonable_python(field.get_default(call_default_factory=True), fallback=str),
        }
        for name, field in options.model_fields.items()
    ]


def _describe_pass(step: Pass) -> dict[str, Any]:
    rules: dict[str, dict[str, str]] = {}
    for rule in step.rules:  # several patterns may go under one name, and the first speaks for all
        rules.setdefault(rule.name, {"name": rule.name, "summary": rule.summary, "math": rule.math})
    return {
        "name": step.name,
        "summary": step.summary,
        "needs": step.needs,
        "phase": step.phase,
        "options": _describe_options(step.options),
        "rules": [*rules.values()],
    }


def _field_texts(options: type[Options]) -> dict[str, str]:
    """The docstring under each field. Pydantic can read them too, but would on every start."""
    texts: dict[str, str] = {}
    for kind in reversed(options.__mro__[: options.__mro__.index(Options)]):
        with suppress(OSError, TypeError, SyntaxError):  # its source is not to be had
            match ast.parse(textwrap.dedent(inspect.getsource(kind))).body:
                case [ast.ClassDef(body=body)]:
                    for pair in pairwise(body):
                        texts |= _text_under_field(*pair)
    return texts


def _text_under_field(first: ast.stmt, second: ast.stmt) -> dict[str, str]:
    match first, second:
        case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
            return {name: " ".join(text.split())}
    return {}
