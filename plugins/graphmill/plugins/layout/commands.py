"""`graphmill measure-ranks` and `graphmill run-sharded`. They import the rest when they run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from graphmill.engine import StartWorkers

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_address = click.option(
    "--address", metavar="RAY_ADDRESS", help="The Ray cluster to run on.  [default: a private one]"
)
_threads = click.option(
    "--threads", type=click.IntRange(1), default=1, metavar="N", help="CPUs for each rank."
)


@click.command("measure-ranks")
@click.option(
    "--ranks",
    type=click.IntRange(2, 256),
    default=2,
    metavar="N",
    help="How many processes to start.  [default: 2]",
)
@_address
@_threads
@click.option("--json", "as_json", is_flag=True, help="Print layout's options for a job file.")
@click.pass_obj
def measure_ranks(
    start_workers: StartWorkers, ranks: int, address: str | None, threads: int, as_json: bool
) -> None:
    """Measure the devices' speeds, for the layout pass to plan with.

    Prints them as flags: graphmill optimize ... $(graphmill measure-ranks)
    """
    from graphmill.plugins.layout.serving.measure import measure_devices

    figures = measure_devices(start_workers, ranks, address=address, threads=threads)
    flags = " ".join(f"--set layout.{name}={value:g}" for name, value in figures)
    click.echo(figures.model_dump_json() if as_json else flags)


@click.command("run-sharded")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--inputs",
    required=True,
    metavar="IN.npz",
    type=_FILE,
    help="An .npz file of the model's inputs by name.",
)
@click.option(
    "-o",
    "--output",
    metavar="OUT.npz",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The .npz file for its outputs.",
)
@_address
@_threads
@click.option(
    "--timeout",
    "timeout_s",
    type=click.IntRange(1, 10**6),
    default=600,
    metavar="SECONDS",
    help="The longest wait for free CPUs, for loading and for a run.  [default: 600]",
)
@click.option(
    "--measure",
    is_flag=True,
    help="Time the plan, beside its prediction and the unsharded NAME.onnx.",
)
@click.pass_obj
def run_sharded(
    start_workers: StartWorkers,
    folder: Path,
    inputs: Path,
    output: Path | None,
    address: str | None,
    threads: int,
    timeout_s: int,
    measure: bool,
) -> None:
    """Run a sharded model, with one process for each rank.

    FOLDER is a NAME.sharded that the layout and reshard passes wrote.
    """
    from graphmill.engine import ConfigError, read_arrays
    from graphmill.plugins.layout.manifest import Manifest
    from graphmill.plugins.layout.serving.measure import time_plan
    from graphmill.plugins.layout.serving.model import serve_sharded, write_outputs

    if not (output or measure):
        raise click.UsageError("give -o for the outputs, or --measure")
    if output and output.exists() and output.samefile(inputs):
        raise ConfigError(f"{output} holds the inputs; write the outputs elsewhere")
    feeds, manifest = read_arrays(inputs), Manifest.read(folder)
    try:
        manifest.scatter(feeds)  # a wrong input is better found before the ranks start
    except ConfigError as error:
        raise ConfigError(f"{inputs}: {error}") from None
    with serve_sharded(
        start_workers, folder, address=address, threads=threads, timeout_s=timeout_s
    ) as model:
        if output:
            write_outputs(outputs := model.run(feeds), output)
            summary = f"{len(outputs)} outputs from {manifest.grid.size} ranks"
            click.echo(f"{output}: {summary}", err=True)
        if measure:
            click.echo(time_plan(model, folder, feeds, threads))
