"""`graphmill optimize`. One file is optimized here, and imports nothing that a fleet needs."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphmill.engine.files import STAGING_PREFIX, remove_abandoned
from graphmill.engine.progress import on_progress
from graphmill.engine.runtime.child import Crashed
from graphmill.jobs.cli.child import in_child
from graphmill.jobs.cli.flags import (
    interface_flags,
    refuse_spaced_lists,
    run_flags,
    settings_flags,
    take_interface,
    take_outlets,
    take_settings,
)
from graphmill.jobs.cli.plugins import registry_with
from graphmill.jobs.platforms import refuse_package_cache, require_linux
from graphmill.jobs.redaction import redact
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.wording import PROGRESS_EVERY_S, print_json, result_lines, say, warnings_of

if TYPE_CHECKING:
    from graphmill.engine.result import Result
    from graphmill.engine.settings import Settings


@click.command("optimize")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "-o", "--output", required=True, metavar="OUTPUT", help="The file, folder or bucket to write."
)
@settings_flags
@interface_flags
@run_flags
def command(sources: tuple[str, ...], output: str, **flags: Any) -> None:
    """Optimize SOURCE and verify the result.

    One file is optimized without Ray. A folder, a glob, or an s3://, gs://, az:// or hf://
    address is optimized into the folder OUTPUT, and only what has changed is done again.
    """
    # NumPy would start a thread for each core, and they spin while they wait for work.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    settings = take_settings(flags).model_copy(update=take_interface(flags))
    refuse_spaced_lists(sources[1:], settings)
    source = Path(sources[0])
    if len(sources) > 1 or "://" in sources[0] + output or not source.is_file():
        require_linux(f"{redact(sources[0])} is not one local file, and optimizing many")
        from graphmill.jobs.cli.fleet import job_of_arguments, run_and_exit

        run_and_exit(job_of_arguments(sources, output, settings), **flags)
    is_folder = output.endswith(("/", os.sep)) or Path(output).is_dir()
    target = Path(output, source.name) if is_folder else Path(output)
    refuse_package_cache(str(target.absolute()))
    for name in ("address", "executor", "on_failure", "prune", "state"):
        if flags[name]:
            say(f"--{name.replace('_', '-')} has no effect on one file")
    if flags["dry_run"] or flags["samples"] or settings.goal != "exact" or settings.float16:
        from graphmill.jobs.cli.samples import account, find_for_file

        registry = registry_with(flags["plugins"])
        scratch = click.get_current_context().with_resource(scratch_folder())
        settings, place = find_for_file(source, flags["samples"], settings, registry, scratch)
        if flags["dry_run"]:
            say(f"{source}: would be optimized into {target}")
            say(f"{source}: {account(source, place, settings, registry)}")
            return
    optimize = partial(_optimize_in_child, source, target, settings, flags["plugins"])
    if outlets := take_outlets(flags):
        from graphmill.jobs.metrics.export import export_one

        result = export_one(outlets, optimize)
    else:
        result = optimize()
    for warning in warnings_of(result):
        say(f"{source}: {warning}")
    first, *others = result_lines(result, flags["verbose"])
    for line in (f"{source}: {first}", *others):
        say(line)
    if flags["as_json"]:
        print_json([result])
    raise SystemExit(1 if result.status == "failed" else 0)


def _optimize_in_child(
    source: Path, output: Path, settings: Settings, plugins: Sequence[str]
) -> Result:
    """Optimize one file. A crash is a failed result, and leaves the earlier output as it was."""
    from graphmill.engine.result import Cause, Result, unmeasured_result

    with tempfile.TemporaryDirectory(prefix="graphmill-") as folder:
        receipt = Path(folder, "result.json")
        try:
            return in_child(partial(_optimize, source, output, settings, plugins, receipt))
        except Crashed as crash:
            return unmeasured_result(receipt, str(crash)) or Result(
                source=str(source), status="failed", cause=Cause.CRASH, error=str(crash)
            )
        finally:
            remove_abandoned(output.parent, STAGING_PREFIX)


def _optimize(
    source: Path, output: Path, settings: Settings, plugins: Sequence[str], receipt: Path
) -> Result:
    from graphmill.engine.build import optimize_file

    registry, said_at = registry_with(plugins), time.monotonic()

    def show(text: str) -> None:
        nonlocal said_at
        if time.monotonic() - said_at > PROGRESS_EVERY_S:
            said_at = time.monotonic()
            say(f"{source}: {text}")

    with on_progress(show):
        return optimize_file(
            source, output, settings, registry, requires_samples=True, receipt=receipt
        )
