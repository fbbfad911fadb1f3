"""`graphmill cancel`."""

import click

from graphmill.jobs.cli.flags import queue_arguments
from graphmill.jobs.wording import say


@click.command("cancel")
@queue_arguments
def command(target: str, patterns: tuple[str, ...], state: str | None) -> None:
    """Cancel the queued and running models, or those that match. A later run does them."""
    from graphmill.jobs.state.control import cancel, find_state
    from graphmill.jobs.state.queue import Queue

    say(f"{len(cancel(Queue(find_state(target, state)), patterns))} cancelled")
