"""`graphmill plugins`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from graphmill.jobs.cli.flags import json_flag, plugin_flag
from graphmill.jobs.wording import printable, say

if TYPE_CHECKING:
    from graphmill.engine.passes.registry import Registry

_LISTED_BY_NAME = ["forms", "shape_rules", "sharding_rules", "operator_facts", "targets"]
_LISTED_BY_NAME += ["sample_readers", "stores", "commands"]


@click.command("plugins")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@plugin_flag
@json_flag
def command(names: tuple[str, ...], plugins: tuple[str, ...], as_json: bool) -> None:
    """List the plugins, or those named, with their passes, options, rules and metrics.

    The exit status is 1 if some plugin could not be loaded.
    """
    from graphmill.engine.errors import unknown_name
    from graphmill.jobs.cli.catalog import describe_plugin

    registry = registry_with(plugins)
    if unknown := [name for name in names if name not in registry.plugins]:
        raise unknown_name("plugin", unknown[0], registry.plugins)
    listed = [describe_plugin(registry.plugins[name]) for name in names or registry.plugins]
    if as_json:
        click.echo(json.dumps({"version": 1, "plugins": listed, "faults": registry.faults}))
    else:
        click.echo("\n\n".join("\n".join(map(printable, _lines(plugin))) for plugin in listed))
    raise SystemExit(1 if registry.faults else 0)


def registry_with(files: Sequence[str]) -> Registry:
    """The installed plugins and those in `files`. Each that is left out is told of."""
    from graphmill.engine.passes.registry import load_plugins

    if files:
        from graphmill.jobs.spec.plugin_files import local_copies
    registry = load_plugins(files=local_copies(files) if files else ())
    for fault in registry.faults:
        say(fault)
    return registry


def _lines(plugin: dict[str, Any]) -> Iterator[str]:
    yield f"{plugin['name']} {plugin['version']} ({plugin['origin']})"
    for step in plugin["passes"]:
        needs = f" (needs {', '.join(step['needs'])})" if step["needs"] else ""
        yield _line(f"  pass {step['name']}{needs}", step["summary"])
        yield from map(_option_line, step["options"])
        for rule in step["rules"]:
            level = "" if rule["math"] == "safe" else f" (--math {rule['math']})"
            yield _line(f"    rule {rule['name']}{level}", rule["summary"])
    for gate in plugin["gates"]:
        yield _line(f"  gate {gate['name']}", gate["summary"])
        yield from map(_option_line, gate["options"])
    for name, summary in plugin["metrics"].items():
        yield _line(f"  metric {name}", summary)
    for kind in _LISTED_BY_NAME:
        if plugin[kind]:
            yield _line(f"  {kind.replace('_', ' ')}", ", ".join(plugin[kind]))


def _option_line(option: dict[str, Any]) -> str:
    default = " (required)" if option["required"] else f" = {json.dumps(option['default'])}"
    return _line(f"    option {option['name']}{default}", option["summary"])


def _line(subject: str, summary: str) -> str:
    return f"{subject}: {summary}" if summary else subject
