"""`graphmill run`."""

from typing import Any

import click

from graphmill.jobs.cli.flags import run_flags


@click.command("run")
@click.argument("job_file", metavar="JOB.yaml")
@run_flags
def command(job_file: str, **flags: Any) -> None:
    """Run the job that JOB.yaml describes. Flags take the place of its keys."""
    from graphmill.jobs.cli.fleet import run_and_exit
    from graphmill.jobs.spec.jobfile import load_job

    run_and_exit(load_job(job_file, check_passes=not flags["plugins"]), **flags)
