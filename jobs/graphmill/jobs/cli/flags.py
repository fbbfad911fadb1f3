"""Flags that several commands share."""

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


def _together(*options: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
state_flag = click.option(
    "--state",
    metavar="DIR",
    help="Where the queue and the history are kept.  [default: OUTPUT.graphmill]",
)
plugin_flag = click.option(
    "--plugin", "plugins", multiple=True, metavar="FILE", help="Load a plugin's wheel or .py file."
)
adopt_flag = click.option(
    "--adopt", is_flag=True, help="Replace files in the output that others wrote or changed."
)

queue_arguments = _together(
    click.argument("target", metavar="JOB.yaml|OUTPUT"),
    click.argument("patterns", metavar="[PATTERN]...", nargs=-1),
    state_flag,
)

judging_flags = _together(
    click.option(
        "--metric",
        multiple=True,
        metavar="NAME[,label=ARRAY][,output=NAME]",
        help="Judge an output by the samples' labels, with accuracy, f1, average-precision, rmse, "
        "dice or perplexity.",
    ),
    click.option(
        "--feedback",
        multiple=True,
        metavar="INPUT=OUTPUT",
        help="State that callers feed back.  [default: found by names and shapes]",
    ),
    click.option("--no-feedback", is_flag=True, help="No output is fed back into an input."),
)

settings_flags = _together(
    click.option(
        "--goal",
        type=click.Choice(["exact", "latency", "size"]),
        help="exact keeps the answers. latency and size trade a little accuracy for CPU time or "
        "bytes, and need samples."
        "  [default: exact]",
    ),
    click.option(
        "--max-loss",
        type=float,
        metavar="FRACTION",
        help="The share of a task's score that a lossy result may lose.  [default: 0.01]",
    ),
    click.option(
        "--target",
        metavar="TARGET",
        help="The runtime that will serve the result: standard, onnxruntime, onnxruntime==VERSION, "
        "openvino or a plugin's.  [default: standard for the goal exact, else onnxruntime]",
    ),
    click.option(
        "--batch",
        type=click.IntRange(1),
        metavar="N",
        help="Time calls of N requests, as your server batches them.  [default: 1]",
    ),
    judging_flags,
    click.option(
        "--float16",
        is_flag=True,
        help="Convert to float16 within --max-loss, keeping float inputs and outputs.",
    ),
    click.option(
        "--chain",
        metavar="PASS,...",
        help="The passes to run, in order.  [default: the goal's; fold,patterns for exact]",
    ),
    click.option(
        "--gate",
        "gates",
        multiple=True,
        metavar="GATE",
        help="Publish only what this gate of a plugin accepts.",
    ),
    click.option("--skip", multiple=True, metavar="RULE", help="Leave out a rule or a pass."),
    click.option(
        "--set",
        "options",
        multiple=True,
        metavar="PASS.OPTION=VALUE",
        help="Set a pass's option, or with PASS.OPTION.KEY=VALUE one entry of it.",
    ),
    click.option(
        "--dim",
        "dims",
        multiple=True,
        metavar="NAME=SIZE",
        help="Fix the input dimensions of this name. The outputs' sizes are derived.",
    ),
    click.option(
        "--equal-dims",
        multiple=True,
        metavar="NAME,...",
        help="Promise that the input dimensions of this name are always equal. NAME=OTHER ties two "
        "names, and * stands for every name.",
    ),
    click.option(
        "--opset", type=click.IntRange(1), metavar="N", help="Raise the model to this opset first."
    ),
    click.option(
        "--math",
        type=click.Choice(["safe", "finite", "aggressive"]),
        help="What rules may assume about values.  [default: safe]",
    ),
    click.option("--no-verify", is_flag=True, help="Do not compare the result with its source."),
    click.option(
        "--inputs",
        multiple=True,
        metavar="SAMPLES",
        help="Your own samples: a file or folder of text, tables, pictures, sound or arrays.",
    ),
    click.option(
        "--require-verified",
        is_flag=True,
        help="Fail a model that cannot be verified, instead of publishing it unchanged.",
    ),
    click.option(
        "--accept-unverified",
        is_flag=True,
        help="Publish changes that cannot be verified, instead of leaving them out.",
    ),
    click.option("--tolerance", type=float, help="The relative error to allow in floats."),
    click.option(
        "--custom-ops", multiple=True, metavar="LIB.so", help="Load onnxruntime custom operators."
    ),
    click.option(
        "--measure",
        is_flag=True,
        help="Measure CPU time and memory, before and after. The goals latency and size always do.",
    ),
    click.option(
        "--no-remember",
        is_flag=True,
        help="Time and choose afresh, without what earlier models of this architecture showed.",
    ),
    click.option(
        "--strict", is_flag=True, help="Fail a model when a pass is rolled back or found wrong."
    ),
    click.option(
        "--threads", type=click.IntRange(1), metavar="N", help="CPUs for each model.  [default: 1]"
    ),
)

run_flags = _together(
    click.option(
        "--workers",
        type=click.IntRange(1),
        metavar="N",
        help="How many models to work on at once.  [default: one for each CPU]",
    ),
    click.option("--address", metavar="RAY_ADDRESS", help="Run on this Ray cluster."),
    click.option(
        "--executor",
        type=click.Choice(["auto", "local", "ray"]),
        help="Run models on Ray, or without it.  [default: auto, which is local for a small run]",
    ),
    click.option(
        "--samples", metavar="ROOT", help="A folder or bucket with samples under the models' names."
    ),
    plugin_flag,
    state_flag,
    click.option(
        "--on-failure",
        type=click.Choice(["keep", "copy", "omit"]),
        help="For a failed model, keep the last result, copy the source or leave it out."
        "  [default: keep]",
    ),
    click.option(
        "--fail-on",
        type=click.Choice(["any", "new"]),
        help="Exit with status 1 on any failure, or only on a new one.  [default: any]",
    ),
    click.option(
        "--dry-run",
        is_flag=True,
        help="Show what would run, why, and with which samples. Write nothing.",
    ),
    click.option("--limit", type=click.IntRange(1), metavar="N", help="Try at most N models."),
    click.option(
        "--prune", is_flag=True, help="Remove the job's outputs whose source is gone or excluded."
    ),
    click.option("--force", is_flag=True, help="Optimize models even if nothing has changed."),
    adopt_flag,
    click.option("--metrics-file", metavar="FILE", help="Write Prometheus metrics at the end."),
    click.option("--metrics-listen", metavar="[HOST:]PORT", help="Serve metrics during the run."),
    click.option("--pushgateway", metavar="URL", help="Push metrics at the end."),
    click.option("-v", "--verbose", is_flag=True, help="Show the evidence of every check."),
    json_flag,
)


interface_flags = _together(
    click.option(
        "--input-shape",
        "input_shapes",
        multiple=True,
        metavar="NAME:1,3,224,224",
        help="Fix an input's shape. -1 leaves a dimension dynamic.",
    ),
    click.option(
        "--outputs",
        multiple=True,
        metavar="NAME,...",
        help="Keep only these outputs, which may be inner values.",
    ),
    click.option(
        "--cut-inputs", multiple=True, metavar="NAME,...", help="Make these inner values inputs."
    ),
    click.option(
        "--freeze-weights", is_flag=True, help="Treat weights that are also inputs as constants."
    ),
)


def take_settings(flags: dict[str, Any]) -> Settings:
    """Remove the values of `settings_flags` from `flags`, and return what they mean."""
    from graphmill.engine.settings import Settings, parse_options

    verify = {
        "enabled": not flags.pop("no_verify"),
        "inputs": flags.pop("inputs"),
        "required": flags.pop("require_verified"),
        "accept_unverified": flags.pop("accept_unverified"),
        "tolerance": flags.pop("tolerance"),
        "libraries": flags.pop("custom_ops"),
    }
    values = {
        "chain": flags.pop("chain"),
        **{name: ",".join(flags.pop(name)) for name in ("skip", "gates", "equal_dims")},
        "options": _nested(flags.pop("options")),
        "dims": read_dims(flags.pop("dims")),
        "verify": given(verify),
        "remember": False if flags.pop("no_remember") else None,
        **take_judging(flags),
        **{name: flags.pop(name) for name in ("opset", "math", "strict", "threads", "batch")},
        **{name: flags.pop(name) for name in ("goal", "float16", "max_loss", "target", "measure")},
    }
    return parse_options(Settings, given(values), "settings")


def take_judging(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the values of `judging_flags` from `flags`, and return them as settings."""
    feedback = dict(_pair(text, "--feedback", "INPUT=OUTPUT") for text in flags.pop("feedback"))
    if (has_no_state := flags.pop("no_feedback")) and feedback:
        raise click.UsageError("--feedback and --no-feedback contradict each other")
    return {"metric": flags.pop("metric"), "feedback": {} if has_no_state else feedback or None}


def take_outlets(flags: dict[str, Any]) -> dict[str, str]:
    """Remove the metrics flags from `flags`, and return those given as keys of `metrics:`."""
    names = {"file": "metrics_file", "listen": "metrics_listen", "pushgateway": "pushgateway"}
    return given({key: flags.pop(flag) for key, flag in names.items()})


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def read_dims(texts: Iterable[str]) -> dict[str, str]:
    from graphmill.engine.option_types import read_names

    return dict(_pair(text, "--dim", "NAME=SIZE") for text in read_names(",".join(texts)))


def _pair(text: str, flag: str, form: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise click.BadParameter(f"{text!r} is not {form}", param_hint=flag)
    return key.strip(), value.strip()


def _nested(assignments: Iterable[str]) -> dict[str, Any]:
    """`a.b.c=1` becomes {a: {b: {c: "1"}}}. Further dots belong to the last key."""
    options: dict[str, Any] = {}
    for text in assignments:
        key, value = _pair(text, "--set", "PASS.OPTION=VALUE")
        *parents, last = key.split(".", 2)
        if not parents:
            raise click.BadParameter(f"{text!r} is not PASS.OPTION=VALUE", param_hint="--set")
        table = options
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise click.BadParameter(f"{parent} is set twice", param_hint="--set")
        table[last] = value
    return options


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
