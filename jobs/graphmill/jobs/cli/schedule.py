"""`graphmill schedule`."""

from pathlib import Path

import click

from graphmill.jobs.platforms import require_linux


@click.command("schedule")
@click.argument("job_files", metavar="JOB.yaml...", nargs=-1, required=True, type=Path)
@click.option(
    "--listen",
    default="127.0.0.1:9464",
    show_default=True,
    metavar="[HOST:]PORT",
    help="Where to serve /metrics and /healthz.",
)
@click.option("--address", metavar="RAY_ADDRESS", help="Join this Ray cluster; start none.")
def command(job_files: tuple[Path, ...], listen: str, address: str | None) -> None:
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
