"""`graphmill unpin`."""

import click

from graphmill.jobs.cli.flags import queue_arguments
from graphmill.jobs.wording import say


@click.command("unpin")
@queue_arguments
def command(target: str, patterns: tuple[str, ...], state: str | None) -> None:
    """Let the next run bring the models up to date again."""
    from graphmill.jobs.service.history import History

    say(f"{len(History(target, state).pin(patterns, False))} model(s) unpinned")
