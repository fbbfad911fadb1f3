"""`graphmill inspect`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from graphmill.jobs.cli.flags import given, json_flag, plugin_flag
from graphmill.jobs.wording import print_json, size_text, time_text

_MOST_CHARACTERS = 100


@click.command("inspect")
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument(
    "other", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "--profile",
    is_flag=True,
    help="Run each model, and show its time by the operators that the runtime really runs. "
    "Without --inputs it runs small generated inputs, whose shares can be far from real ones.",
)
@click.option("--inputs", multiple=True, metavar="SAMPLES", help="Profile on these samples.")
@click.option("--target", metavar="TARGET", help="Profile in this runtime.  [default: onnxruntime]")
@click.option(
    "--threads", type=click.IntRange(1), metavar="N", help="Profile on N CPUs.  [default: 1]"
)
@click.option(
    "--custom-ops", multiple=True, metavar="LIB.so", help="Load onnxruntime custom operators."
)
@plugin_flag
@json_flag
def command(model: Path, other: Path | None, profile: bool, as_json: bool, **flags: Any) -> None:
    """Show MODEL's interface, weights and operators, beside OTHER's if it is given."""
    from graphmill.jobs.cli.summary import print_table
    from graphmill.jobs.report.inspection import describe

    if not profile and any(flags.values()):
        raise click.UsageError("only --profile runs the model, so the other options need it")
    models: list[dict[str, Any]] = [
        describe(path) | ({"profiles": _profiles(path, **flags)} if profile else {})
        for path in (model, other)
        if path
    ]
    if as_json:
        print_json(models)
        return
    rows = [*_rows([_overview(one) for one in models])]
    for part in ("inputs", "outputs", "weight_bytes", "operators", "metadata"):
        if found := [*_rows([one[part] for one in models], part)]:
            rows += [[""], [part.replace("_bytes", "s").upper()], *found]
    rows += _profile_rows([one.get("profiles", {}) for one in models])
    print_table(["", *(one["path"] for one in models), *["change"] * bool(other)], rows)


def _profiles(
    path: Path,
    inputs: Sequence[str],
    custom_ops: Sequence[str],
    plugins: Sequence[str],
    **flags: Any,
) -> dict[str, Any]:
    """By workload, where the time of one run goes."""
    from graphmill.engine.build.cost import profile_model
    from graphmill.engine.settings import Settings, parse_options
    from graphmill.jobs.cli.plugins import registry_with

    verify = {"inputs": inputs, "libraries": custom_ops}
    settings = parse_options(Settings, {**given(flags), "verify": verify}, "settings")
    return {
        load.name: {
            "inputs": load.shapes,
            "seconds": found.seconds,
            "matrix_share": found.matrix_share,
            "by_operator": found.by_operator,
            "nodes": [*map(asdict, found.nodes)],
        }
        for load, found in profile_model(path, settings, registry_with(plugins))
    }


def _profile_rows(profiles: Sequence[Mapping[str, Any]]) -> Iterator[list[str]]:
    def cells(found: Mapping[str, Any]) -> dict[str, str]:
        total_s = found["seconds"] or 1.0
        return {
            **{f"shape of {name}": str(shape) for name, shape in [*found["inputs"].items()][:4]},
            "all nodes": time_text(found["seconds"]),
            "in matrix products": f"{found['matrix_share']:.0%}",
            **{op: f"{time_text(s)} ({s / total_s:.0%})" for op, s in found["by_operator"].items()},
        }

    for name in dict.fromkeys(name for one in profiles for name in one):
        tables = [cells(one[name]) if name in one else {} for one in profiles]
        yield from ([""], [f"TIME OF A {name.upper()}"])
        yield from (row[: 1 + len(tables)] for row in _rows(tables, "time"))


def _overview(model: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "size": model["size_bytes"],
        "nodes": model["nodes"],
        "weights": model["weight_elements"],
        "subgraphs": model["subgraphs"],
        "functions": model["functions"],
        "opsets": ", ".join(f"{domain} {version}" for domain, version in model["opsets"].items()),
        "IR version": str(model["ir_version"]),
        "producer": model["producer"],
        "external data": ", ".join(model["external_data"]),
    }


def _rows(tables: Sequence[Mapping[str, Any]], part: str = "") -> Iterator[list[str]]:
    for key in dict.fromkeys(key for table in tables for key in table):
        values = [table.get(key) for table in tables]
        if part or any(values):
            in_bytes = part == "weight_bytes" or (not part and key == "size")
            cells = [_text(value, in_bytes) for value in values]
            yield [
                key,
                *cells,
                *([_change(values[0], values[1], in_bytes)] if len(values) == 2 else []),
            ]


def _change(before: Any, after: Any, in_bytes: bool) -> str:
    if before == after:
        return ""
    if isinstance(before, str) or isinstance(after, str):
        return "differs"
    difference = (after or 0) - (before or 0)
    return "+-"[difference < 0] + _text(abs(difference), in_bytes)


def _text(value: Any, in_bytes: bool) -> str:
    if isinstance(value, int):
        return size_text(value) if in_bytes else f"{value:,}"
    text = "-" if value is None else str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
