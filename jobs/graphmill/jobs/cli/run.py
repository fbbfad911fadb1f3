"""`graphmill run` and `schedule`: running job files, now or at their times."""

from pathlib import Path
from typing import Any

import click

from graphmill.jobs.cli.flags import run_flags
from graphmill.jobs.platforms import require_linux


@click.command
@click.argument("job_file", metavar="JOB.yaml")
@click.argument("patterns", metavar="[PATTERN]...", nargs=-1)
@run_flags
def run(job_file: str, patterns: tuple[str, ...], **flags: Any) -> None:
    """Run the job that JOB.yaml describes, or only its models that match a PATTERN.

    A flag replaces the job's key of the same name.
    """
    require_linux("running a job")
    from graphmill.jobs.cli.fleet import run_and_exit
    from graphmill.jobs.spec.jobfile import load_job

    run_and_exit(load_job(job_file, check_passes=not flags["plugins"]), patterns, **flags)


@click.command
@click.argument("job_files", metavar="JOB.yaml...", nargs=-1, required=True, type=Path)
@click.option(
    "--listen",
    default="127.0.0.1:9464",
    show_default=True,
    metavar="[HOST:]PORT",
    help="Where to serve /metrics and /healthz.",
)
@click.option("--address", metavar="RAY_ADDRESS", help="Run on this Ray cluster.")
def schedule(job_files: tuple[Path, ...], listen: str, address: str | None) -> None:
    """Run each job at the times of its `schedule`, until stopped.

    Job files are read again when they change. A run that was missed is made up once.
    """
    require_linux("scheduling jobs")
    from graphmill.jobs.cli.fleet import stop_on_signals
    from graphmill.jobs.service.schedule.scheduler import keep_schedules
    from graphmill.jobs.spec.outlets import split_address

    try:
        split_address(listen)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--listen") from None
    with stop_on_signals() as (stop, _):
        keep_schedules(job_files, listen, address, stop)
