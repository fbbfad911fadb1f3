"""`graphmill new-plugin`, which writes the example plugin under another name."""

import re
import shlex
from pathlib import Path

import click

from graphmill.engine.errors import ConfigError
from graphmill.jobs.wording import say

_PACKAGED = Path(__file__).parents[1] / "plugin_template"
_IN_CHECKOUT = Path(__file__).parents[4] / "plugins" / "example"
_FILES = ("pyproject.toml", "README.md", "graphmill_example/*.py", "tests/*.py")
_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")


@click.command("new-plugin")
@click.argument("name")
@click.option(
    "-o", "--output", metavar="FOLDER", help="Where to write it.  [default: graphmill-NAME]"
)
def command(name: str, output: str | None) -> None:
    """Write an installable plugin with a rule, a pass with options, a metric, and tests."""

    name = name.removeprefix("graphmill-")
    folder = Path(output or f"graphmill-{name}")
    write_plugin(name, folder)
    say(f"Wrote {folder}. Next:")
    say(f"  cd {shlex.quote(str(folder))} && pip install -e '.[test]' && pytest")


def write_plugin(name: str, folder: Path) -> None:
    """Fill `folder`, which must be new or empty."""
    from graphmill.engine.passes.registry import load_plugins

    if not _NAME.fullmatch(name) or len(name) > 40:
        raise ConfigError(f"{name!r}: a name has up to 40 small letters, digits, - and _: my-rules")
    for plugin in load_plugins().plugins.values():
        if plugin.is_built_in and (name == plugin.name or ("chain", name) in plugin.claims()):
            raise ConfigError(f"{name!r} is taken by the built-in plugin {plugin.name}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists already; choose another name or --output")
    template = _PACKAGED if _PACKAGED.is_dir() else _IN_CHECKOUT
    for file in (file for pattern in _FILES for file in template.glob(pattern)):
        target = folder / _renamed(file.relative_to(template).as_posix(), name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(_renamed(file.read_text("utf-8"), name), "utf-8")


def _renamed(text: str, name: str) -> str:
    """Beside an underscore the word is part of an identifier, where a hyphen cannot stand."""
    identifier = name.replace("-", "_")
    return re.sub(
        r"((?<=_)example|example(?=_))|example", lambda m: identifier if m[1] else name, text
    )
