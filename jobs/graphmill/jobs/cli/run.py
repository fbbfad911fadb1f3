"""`graphmill run`."""

from typing import Any

import click

from graphmill.jobs.cli.flags import run_flags
from graphmill.jobs.platforms import require_linux


@click.command("run")
@click.argument("job_file", metavar="JOB.yaml")
@click.argument("patterns", metavar="[PATTERN]...", nargs=-1)
@run_flags
def command(job_file: str, patterns: tuple[str, ...], **flags: Any) -> None:
    """Run the job that JOB.yaml describes, or only its models that match a PATTERN.

    Flags take the place of the job's keys.
    """
    require_linux("running a job")
    from graphmill.jobs.cli.fleet import run_and_exit
    from graphmill.jobs.spec.jobfile import load_job

    run_and_exit(load_job(job_file, check_passes=not flags["plugins"]), patterns, **flags)
