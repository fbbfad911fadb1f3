"""`graphmill verify`: compare two models, whoever made them."""

from __future__ import annotations

import dataclasses
import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphmill.jobs.cli.child import in_child
from graphmill.jobs.cli.flags import (
    given,
    interface_flags,
    json_flag,
    judging_flags,
    read_dims,
    take_interface,
    take_judging,
)
from graphmill.jobs.wording import printable

if TYPE_CHECKING:
    from graphmill.engine.settings import Settings

_MODEL = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("source", type=_MODEL)
@click.argument("result", type=_MODEL)
@click.option("--inputs", multiple=True, metavar="SAMPLES", help="Compare on these samples too.")
@click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="Compare at this size.")
@click.option("--equal-dims", multiple=True, metavar="NAME", help="Keep these dimensions equal.")
@click.option("--tolerance", type=float, help="The relative error to allow in floats.")
@click.option(
    "--custom-ops",
    "libraries",
    multiple=True,
    metavar="LIB.so",
    help="Load onnxruntime custom operators.",
)
@click.option(
    "--require-verified",
    "required",
    is_flag=True,
    help="Exit with status 1 if the verdict is unverified.",
)
@click.option("--math", metavar="LEVEL", help="The --math of RESULT.  [default: safe]")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="CPUs to use.  [default: 1]")
@click.option(
    "--max-loss", type=float, metavar="FRACTION", help="Judge a lossy RESULT by this budget."
)
@judging_flags
@interface_flags
@json_flag
def command(source: Path, result: Path, as_json: bool, **flags: Any) -> None:
    """Check that RESULT gives the answers of SOURCE. Exits 1 if it does not.

    With --max-loss, check that its answers on the real samples of --inputs are within that budget.
    """
    from graphmill.engine.settings import Settings, parse_options

    is_lossy = flags["max_loss"] is not None or flags["metric"]
    values = {
        **take_interface(flags),
        **take_judging(flags),
        "dims": read_dims(flags.pop("dims")),
        "equal_dims": ",".join(flags.pop("equal_dims")),
        **{name: flags.pop(name) for name in ("math", "threads", "max_loss")},
        "verify": given(flags),
    }
    settings = parse_options(Settings, given(values), "settings")
    fields = in_child(partial(_judge if is_lossy else _verify, source, result, settings))
    verdict = fields["verification"]
    if as_json:
        click.echo(json.dumps({"version": 1, **fields}))
    else:
        covered = f", {fields['coverage']:.0%} of the nodes run" if fields.get("coverage") else ""
        reason = f": {fields['reason']}" if fields["reason"] else ""
        click.echo(printable(f"{verdict}{covered}{reason}"))
    if verdict == "failed" or (verdict == "unverified" and settings.verify.required):
        raise click.exceptions.Exit(1)


def _verify(source: Path, result: Path, settings: Settings) -> dict[str, Any]:
    from graphmill.engine.build.source import open_source
    from graphmill.engine.passes.registry import load_plugins
    from graphmill.engine.verify.check import verify_files

    with open_source(source, settings, load_plugins()) as opened:
        fields = dataclasses.asdict(verify_files(opened.reference, result, settings))
    del fields["is_local"]
    return {"verification": fields.pop("verdict"), **fields}


def _judge(source: Path, result: Path, settings: Settings) -> dict[str, Any]:
    from graphmill.engine.build.pair import judge_pair

    found = judge_pair(source, result, settings)
    verdict = "unverified" if "unjudged" in found.evidence else "approximate"
    verdict = verdict if found.passed else "failed"
    return {"verification": verdict, "reason": found.reason, "evidence": found.evidence}
