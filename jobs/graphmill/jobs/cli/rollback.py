"""`graphmill rollback`."""

import click

from graphmill.jobs.cli.flags import adopt_flag, queue_arguments
from graphmill.jobs.wording import say


@click.command("rollback")
@queue_arguments
@click.option("--to", metavar="N|source", help="A version, or the source.  [default: one back]")
@adopt_flag
def command(
    target: str, patterns: tuple[str, ...], state: str | None, to: str | None, adopt: bool
) -> None:
    """Put back an earlier version of the models, with their companions, and pin them."""
    from graphmill.jobs.service.history import History

    if to is not None and to != "source" and not to.isdecimal():
        raise click.BadParameter(f"{to!r} is neither a number nor `source`", param_hint="--to")
    history = History(target, state)
    number = None if to is None or to == "source" else int(to)
    for record in history.roll_back(patterns, "source" if to == "source" else number, adopt, say):
        assert record.holdings.current
        version = "its source" if to == "source" else f"version {record.holdings.current.number}"
        say(f"{record.name}: rolled back to {version}, and pinned until `graphmill unpin`")
