"""`graphmill explain`: why a rule did not fire."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from graphmill.jobs.cli.flags import plugin_flag, settings_flags, take_settings
from graphmill.jobs.cli.plugins import registry_with
from graphmill.jobs.wording import printable


@click.command("explain")
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("rule")
@click.option(
    "--node",
    metavar="NAME",
    help="Explain only the node that has this name, or this output.",
)
@plugin_flag
@settings_flags
def command(
    model: Path, rule: str, node: str | None, plugins: tuple[str, ...], **flags: Any
) -> None:
    """Optimize MODEL, and say why RULE does not apply to the nodes that are left."""
    from graphmill.engine.model.load import load_model
    from graphmill.engine.passes.explain import explain_rule

    settings, registry = take_settings(flags), registry_with(plugins)
    for line in explain_rule(partial(load_model, model), rule, node, settings, registry):
        click.echo(printable(line))
