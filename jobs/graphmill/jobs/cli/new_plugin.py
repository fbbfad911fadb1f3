"""`graphmill new-plugin`."""

import shlex
from pathlib import Path

import click

from graphmill.jobs.wording import say


@click.command("new-plugin")
@click.argument("name")
@click.option(
    "-o", "--output", metavar="FOLDER", help="Where to write it.  [default: graphmill-NAME]"
)
def command(name: str, output: str | None) -> None:
    """Write an installable plugin with a rule, a pass with options, a metric, and tests."""
    from graphmill.jobs.cli.scaffold import write_plugin

    name = name.removeprefix("graphmill-")
    folder = Path(output or f"graphmill-{name}")
    write_plugin(name, folder)
    say(f"Wrote {folder}. Next:")
    say(f"  cd {shlex.quote(str(folder))} && pip install -e '.[test]' && pytest")
