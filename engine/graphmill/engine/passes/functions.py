"""Adapt the functions that plugins register, so that all of them are called alike."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_type_hints

from graphmill.engine.errors import ConfigError
from graphmill.engine.settings import Options

if TYPE_CHECKING:
    from onnx_ir.passes import PassBase

    from graphmill.engine.rewrite.builder import Host

PassFunction = Callable[..., Any]


def as_pass(name: str, function: PassFunction | PassBase) -> tuple[Callable[[Any, Any], Any], Any]:
    """Return a function of the context and the options, and the options' class."""
    from onnx_ir.passes import PassBase

    if isinstance(function, type):
        raise ConfigError(f"pass {name} is a class; register {function.__name__}() instead")
    if isinstance(function, PassBase):
        return lambda ctx, _: _run_onnx_ir_pass(name, function, ctx), Options
    return with_options(f"pass {name}", "ctx", function)


def with_options(
    owner: str, first: str, function: PassFunction
) -> tuple[Callable[[Any, Any], Any], Any]:
    """Return `function` in a form that always takes options, and the options' class."""
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) not in (1, 2):
        raise ConfigError(f"{owner} must take ({first}) or ({first}, options)")
    if len(parameters) == 1:
        return lambda subject, _: function(subject), Options
    options = parameters[1].annotation
    if isinstance(options, str):  # resolve only this hint: Context may not be imported at run time
        stub = type("Stub", (), {"__annotations__": {"options": options}})
        options = get_type_hints(stub, vars(inspect.getmodule(function)))["options"]
    return function, options


def _run_onnx_ir_pass(name: str, step: PassBase, ctx: Host) -> None:
    result = step(ctx.model)
    if result.model is not ctx.model:
        result.model.meta.update(ctx.model.meta)
        ctx.model = result.model
    ctx.count(name, int(result.modified))
