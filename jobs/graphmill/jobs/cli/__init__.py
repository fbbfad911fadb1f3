"""The `graphmill` command. A subcommand's module is imported only when it is used."""

import atexit
import gc
from importlib import import_module
from typing import Any

import click

from graphmill.engine.passes.discovery import listed_commands
from graphmill.jobs.platforms import require_linux

COMMANDS = {
    "optimize": ("optimize", "Optimize a model, or a folder, bucket or hub repository of them."),
    "run": ("run.run", "Run a job file."),
    "schedule": ("run.schedule", "Run job files at the times that they name."),
    "report": ("report", "Report on the last run, as text, HTML, JSON or CSV."),
    "inspect": ("inspect", "Show one model, or two side by side."),
    "status": ("queue.status", "Show what is queued, running, done and failed."),
    "retry": ("queue.retry", "Queue failed models for the next run."),
    "cancel": ("queue.cancel", "Cancel queued and running models."),
    "history": ("history.history", "List the versions that are kept of each model."),
    "rollback": ("history.rollback", "Put back an earlier version of models, and pin them."),
    "pin": ("history.pin", "Keep the published version of models."),
    "unpin": ("history.unpin", "Let runs update pinned models again."),
    "verify": ("verify", "Check that two models give the same answers."),
    "record": ("record", "Run a program, and keep a sample of its calls to onnxruntime."),
    "plugins": ("plugins", "List plugins, with their passes, options, rules and metrics."),
    "explain": ("explain", "Say why a rule did not fire on a model's nodes."),
    "new-plugin": ("new_plugin", "Write a new plugin package to start from."),
}
"""By name: the module, with the function unless it is `command`, and a summary."""


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS | listed_commands())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None
        if cmd_name in COMMANDS:
            module, _, function = COMMANDS[cmd_name][0].partition(".")
            command = getattr(import_module(f"{__name__}.{module}"), function or "command")
        elif (command := listed_commands().get(cmd_name)) is None:
            from graphmill.engine.passes.registry import load_plugins  # slow, so only when needed

            command = load_plugins().commands().get(cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(name, summary) for name, (_, summary) in COMMANDS.items()]
        added = ((name, made) for name, made in listed_commands().items() if name not in COMMANDS)
        rows += [(name, made.get_short_help_str(limit=80)) for name, made in added]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            ctx.exit(130)
        except Exception as error:
            from graphmill.engine.errors import ConfigError, ModelError

            if not isinstance(error, ConfigError | ModelError | OSError):
                raise
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2 if isinstance(error, ConfigError) else 1)


def _start_workers(*arguments: Any, **options: Any) -> Any:
    """The `StartWorkers` that plugins' commands get from `click.pass_obj`."""
    require_linux("starting workers on Ray")
    from graphmill.jobs.executors.ray.workers import start_workers

    return start_workers(*arguments, **options)


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "obj": _start_workers}
)
@click.version_option(package_name="graphmill")
def main() -> None:
    """Make ONNX models cheaper to serve, and check that their answers hold.

    Start with: graphmill optimize model.onnx -o lean.onnx
    """
    atexit.register(gc.freeze)  # or Python would spend a third of a second collecting as it exits
