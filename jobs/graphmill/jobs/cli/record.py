"""`graphmill record`. The work is done by `recorder/sitecustomize.py`, inside the program."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import click

from graphmill.engine.errors import ConfigError
from graphmill.engine.option_types import parse_size

_RECORDER = Path(__file__).parents[1] / "recorder"


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    metavar="FOLDER",
    help="Where the samples go, under each model's name.",
)
@click.option(
    "--keep",
    type=click.IntRange(1),
    default=128,
    show_default=True,
    metavar="N",
    help="The calls to keep of each model.",
)
@click.option(
    "--max-size",
    type=parse_size,
    default="2GiB",
    show_default=True,
    metavar="SIZE",
    help="The disk space for each model.",
)
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
def command(output: Path, keep: int, max_size: int, program: tuple[str, ...]) -> None:
    """Run a Python program, and keep a random sample of its calls to onnxruntime.

    The program may be in any virtual environment. The exit status is the program's.
    """
    if not shutil.which(program[0]):
        raise ConfigError(f"{program[0]}: not found, or not executable")
    output.mkdir(mode=0o700, parents=True, exist_ok=True)
    settings = {"FOLDER": output.resolve(), "BASE": Path.cwd(), "CALLS": keep, "BYTES": max_size}
    environment = {**os.environ, **{f"GRAPHMILL_RECORD_{k}": str(v) for k, v in settings.items()}}
    paths = [str(_RECORDER), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if sys.platform == "win32":  # which cannot replace a process
        raise SystemExit(subprocess.call(program, env=environment))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(program[0], program, environment)
