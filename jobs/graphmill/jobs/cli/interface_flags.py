"""The flags that edit a model's inputs and outputs."""

from __future__ import annotations

import glob
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from graphmill.engine.settings import Settings

_Command = TypeVar("_Command", bound=Callable[..., Any])
_SIZES = re.compile(r"((-1|\d+)(,(-1|\d+))*)?", re.ASCII)

_FLAGS = [
    click.option(
        "--input-shape",
        "input_shapes",
        multiple=True,
        metavar="NAME:1,3,224,224",
        help="Fix an input's shape. -1 leaves a dimension dynamic.",
    ),
    click.option(
        "--outputs", multiple=True, metavar="NAME,...", help="Keep these outputs or inner values."
    ),
    click.option(
        "--cut-inputs", multiple=True, metavar="NAME,...", help="Make these inner values inputs."
    ),
    click.option(
        "--freeze-weights", is_flag=True, help="Treat weights that are also inputs as constants."
    ),
]


def interface_flags(command: _Command) -> _Command:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def take_interface(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the values of `interface_flags` from `flags`, and return them as settings."""
    from graphmill.engine.settings import Settings, parse_options

    values = {
        "input_shapes": _shapes(flags.pop("input_shapes")),
        "outputs": _value_names(flags.pop("outputs"), "--outputs"),
        "cut_inputs": _value_names(flags.pop("cut_inputs"), "--cut-inputs"),
        "freeze_weights": flags.pop("freeze_weights"),
    }
    checked = parse_options(Settings, values, "settings")
    return {name: getattr(checked, name) for name in values}


def refuse_spaced_lists(more_sources: Iterable[str], settings: Settings) -> None:
    """onnxsim and onnxslim take `--outputs a b`. Here `b` would be read as another source."""
    if not (settings.input_shapes or settings.outputs or settings.cut_inputs):
        return
    for source in more_sources:
        if "://" not in source and glob.escape(source) == source and not Path(source).exists():
            raise click.UsageError(
                f"{source}: not found. If it belongs to --input-shape, --outputs or --cut-inputs, "
                "repeat that flag before it."
            )


def _shapes(texts: Iterable[str]) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for text in texts:
        name, _, listed = (part.strip() for part in text.rpartition(":"))  # names may hold colons
        listed = re.sub(r"\s*,\s*", ",", listed.strip("[]() "))
        if not name or not _SIZES.fullmatch(listed):
            problem = f"{text!r} is not a name and sizes, such as x:1,3,224,224"
            raise click.BadParameter(problem, param_hint="--input-shape")
        sizes = [int(size) for size in listed.split(",") if size]
        if shapes.setdefault(name, sizes) != sizes:
            raise click.BadParameter(f"{name!r} is given two shapes", param_hint="--input-shape")
    return shapes


def _value_names(texts: Iterable[str], flag: str) -> list[str]:
    from graphmill.engine.option_types import split_commas

    names = [name for text in texts for name in split_commas(text)]
    if "" in names:  # perhaps an unset shell variable, which must not mean "keep everything"
        raise click.BadParameter("a name is empty", param_hint=flag)
    return names
