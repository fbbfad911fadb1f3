"""`graphmill retry`."""

import click

from graphmill.jobs.cli.flags import queue_arguments
from graphmill.jobs.wording import say


@click.command("retry")
@queue_arguments
def command(target: str, patterns: tuple[str, ...], state: str | None) -> None:
    """Queue the failed and cancelled models, or those that match, for the next run."""
    from graphmill.jobs.state.control import find_state, retry
    from graphmill.jobs.state.queue import Queue

    say(f"{len(retry(Queue(find_state(target, state)), patterns))} queued for the next run")
