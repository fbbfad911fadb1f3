"""`graphmill run-sharded`: run a sharded model once, on Ray."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import click

from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.files import atomic_write


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--inputs",
    required=True,
    metavar="IN.npz",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The model's inputs by name.",
)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT.npz",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to write its outputs.",
)
@click.option("--address", metavar="RAY_ADDRESS", help="The cluster to run on.")
@click.option("--threads", type=click.IntRange(1), default=1, metavar="N", help="CPUs per rank.")
def command(folder: Path, inputs: Path, output: Path, address: str | None, threads: int) -> None:
    """Run FOLDER, a NAME.sharded, with one Ray actor for each rank."""
    from graphmill.jobs.service.sharded import open_sharded
    from graphmill.plugins.layout.manifest import Manifest

    if output.exists() and output.samefile(inputs):
        raise ConfigError(f"{output} holds the inputs; write the outputs elsewhere")
    feeds, manifest = _read(inputs), Manifest.read(folder)
    try:
        manifest.scatter(feeds)  # a wrong input is better found before Ray starts
    except ConfigError as error:
        raise ConfigError(f"{inputs}: {error}") from None
    with open_sharded(folder, address=address, threads=threads) as model:
        outputs = model.run(feeds)
        _write(outputs, output)
    click.echo(f"{output}: {len(outputs)} outputs from {manifest.grid.size} ranks", err=True)


def _read(path: Path) -> dict[str, Any]:
    import numpy as np

    if not zipfile.is_zipfile(path):
        raise ConfigError(f"{path} is not an .npz file; write one with numpy.savez")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(array) for name, array in archive.items()}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None


def _write(outputs: dict[str, Any], path: Path) -> None:
    """Not by numpy.savez, which cannot take an array named `file`."""
    import numpy as np

    with atomic_write(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in outputs.items():
            if not isinstance(array, np.ndarray):
                raise ModelError(f"output {name!r} is not a tensor, so .npz cannot hold it")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype(str) if array.dtype == object else array)
