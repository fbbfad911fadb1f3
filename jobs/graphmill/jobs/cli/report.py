"""`graphmill report`."""

import click

from graphmill.jobs.cli.flags import json_flag, state_flag
from graphmill.jobs.wording import count_text, say


@click.command("report")
@click.argument("target", metavar="JOB.yaml|OUTPUT")
@click.option(
    "-o", "--output", "files", multiple=True, metavar="FILE", help="An .html, .json or .csv file."
)
@state_flag
@json_flag
def command(target: str, files: tuple[str, ...], state: str | None, as_json: bool) -> None:
    """Report on the last finished run, and on what has changed since the one before.

    Without -o or --json it prints a summary.
    """
    from graphmill.jobs.cli.summary import print_summary
    from graphmill.jobs.report.fleet import read_fleet
    from graphmill.jobs.report.publish import write_report
    from graphmill.jobs.report.tables import as_json_text
    from graphmill.jobs.spec.outlets import check_file
    from graphmill.jobs.state.control import JobState

    for file in files:
        try:
            check_file(file)
        except ValueError as error:
            raise click.BadParameter(f"{file}: {error}", param_hint="-o") from None
    kept = JobState(target, state)
    fleet = read_fleet(kept.location, kept.job.name if kept.job else None, kept.identities())
    for file in files:
        write_report(fleet, file)
        say(f"Wrote {file}, with {count_text(len(fleet.entries))}")
    if as_json:
        click.echo(as_json_text(fleet))
    elif not files:
        print_summary(fleet.run, [e.model for e in fleet.entries if e.is_published], err=False)
