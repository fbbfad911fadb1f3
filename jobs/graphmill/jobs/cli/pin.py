"""`graphmill pin`."""

import click

from graphmill.jobs.cli.flags import queue_arguments
from graphmill.jobs.wording import say


@click.command("pin")
@queue_arguments
def command(target: str, patterns: tuple[str, ...], state: str | None) -> None:
    """Keep the models as the output has them now, whatever later runs find."""
    from graphmill.jobs.service.history import History

    say(f"{len(History(target, state).pin(patterns, True))} model(s) pinned")
