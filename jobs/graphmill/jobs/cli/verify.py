"""`graphmill verify`: compare two models, whoever made them."""

from __future__ import annotations

import dataclasses
import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphmill.jobs.cli.child import in_child
from graphmill.jobs.cli.flags import given, interface_flags, json_flag, read_dims, take_interface
from graphmill.jobs.wording import printable

if TYPE_CHECKING:
    from graphmill.engine.settings import Settings
    from graphmill.engine.verify.check import Report

_MODEL = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("source", type=_MODEL)
@click.argument("result", type=_MODEL)
@click.option("--inputs", multiple=True, metavar="FILE.npz", help="Compare on these inputs too.")
@click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="Compare at this size.")
@click.option("--equal-dims", multiple=True, metavar="NAME", help="Give these axes one size.")
@click.option("--tolerance", type=float, help="The relative error to allow in floats.")
@click.option("--custom-ops", "libraries", multiple=True, metavar="LIB.so", help="Operators.")
@click.option("--require-verified", "required", is_flag=True, help="Exit 1 when unverified.")
@click.option("--math", metavar="LEVEL", help="What RESULT may assume.  [default: safe]")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="CPUs to use.  [default: 1]")
@interface_flags
@json_flag
def command(
    source: Path,
    result: Path,
    dims: tuple[str, ...],
    equal_dims: tuple[str, ...],
    math: str | None,
    threads: int | None,
    as_json: bool,
    **verify: Any,
) -> None:
    """Check that RESULT gives the answers of SOURCE. Exits 1 if it does not."""
    from graphmill.engine.settings import Settings, parse_options

    sizes = read_dims(dims)
    edits = take_interface(verify)
    values = {"dims": sizes, "math": math, "threads": threads, "verify": given(verify)}
    equal = {"equal_dims": ",".join(equal_dims)}
    settings = parse_options(Settings, given({**values, **equal}) | edits, "settings")
    report = in_child(partial(_verify, source, result, settings))
    if as_json:
        fields = dataclasses.asdict(report)
        del fields["is_local"]
        click.echo(json.dumps({"version": 1, "verification": fields.pop("verdict"), **fields}))
    else:
        covered = f", {report.coverage:.0%} of the nodes run" if report.coverage else ""
        reason = f": {report.reason}" if report.reason else ""
        click.echo(printable(f"{report.verdict}{covered}{reason}"))
    if report.verdict == "failed" or (report.verdict == "unverified" and verify["required"]):
        raise click.exceptions.Exit(1)


def _verify(source: Path, result: Path, settings: Settings) -> Report:
    from graphmill.engine.edited_source import open_source
    from graphmill.engine.passes.registry import load_plugins
    from graphmill.engine.verify import verify_files

    with open_source(source, settings, load_plugins()) as opened:
        return verify_files(opened.reference, result, settings)
