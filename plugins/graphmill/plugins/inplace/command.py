"""`graphmill pack`."""

from pathlib import Path

import click


@click.command("pack", short_help="Place buffers of known lifetimes in one arena.")
@click.argument(
    "source", metavar="BUFFERS.csv", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "--capacity",
    type=click.IntRange(0),
    metavar="BYTES",
    help="Stop at the first placement that fits.  [default: find the smallest]",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="PLACED.csv",
    help="Where the rows go, with their offsets.  [default: standard output]",
)
@click.option(
    "--time-limit",
    type=click.IntRange(1, 10**6),
    default=60,
    metavar="SECONDS",
    help="The longest that it may search.  [default: 60]",
)
@click.option("--seed", type=int, default=0, metavar="N", help="Search in another order.")
def command(
    source: Path, capacity: int | None, output: Path | None, time_limit: int, seed: int
) -> None:
    """Give offsets in one arena to buffers listed as id,lower,upper,size.

    A buffer is live from step `lower` until just before step `upper`. Exits with 1, and writes
    nothing, when no placement within the capacity is found.
    """
    from graphmill.engine import Effort, atomic_write
    from graphmill.plugins.inplace.packing.problem import placement_fault
    from graphmill.plugins.inplace.packing.solve import pack
    from graphmill.plugins.inplace.packing.table import placed_csv, read_buffers

    if output and output.exists() and output.samefile(source):
        raise click.BadParameter("it would overwrite the source", param_hint="-o")
    effort = Effort.within(time_limit)
    buffers, remarks = read_buffers(source)
    for remark in remarks:
        click.echo(f"{source}: {remark}", err=True)
    packing = pack(buffers, effort, capacity, seed)
    arena, bound = packing.arena_bytes, packing.lower_bound_bytes
    if fault := placement_fault(buffers, packing.offsets, arena):
        raise click.ClickException(f"{source}: the placement failed its check: {fault}")
    if effort.timed_out:
        click.echo("the clock stopped the search, so another run may give another answer", err=True)
    if capacity is not None and bound > capacity:
        raise click.ClickException(
            f"{source} cannot fit {capacity} bytes: it needs {bound} or more"
        )
    if capacity is not None and arena > capacity:
        raise click.ClickException(
            f"{source}: found no placement within {capacity} bytes (the best takes {arena}, the"
            f" lower bound is {bound}); try a longer --time-limit or another --seed"
        )
    table = placed_csv(buffers, packing.offsets).encode()
    if output is None:
        click.echo(table, nl=False)
    else:
        with atomic_write(output) as draft:
            draft.write_bytes(table)
    gap = (
        f"{arena / bound - 1:.2%} above the lower bound of {bound}" if arena > bound else "minimal"
    )
    click.echo(f"{len(buffers)} buffers in {arena} bytes, {gap}", err=True)
