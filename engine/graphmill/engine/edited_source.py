"""The source with the interface that the user asked for, which gates compare results with.

Only its inputs and outputs are edited, and no pass has run on it, so it computes what the source
does as far as the two overlap.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphmill.engine.model.graphs import count_operators
from graphmill.engine.model.load import load_model, read_outline
from graphmill.engine.model.save import write_model
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.passes.context import Context
from graphmill.engine.passes.prepare import list_weights_as_inputs, prepare
from graphmill.engine.settings import INTERFACE_EDITS, Settings, stage_names


def write_edited_source(
    source: Path, settings: Settings, folder: Path, generates_samples: bool = True
) -> tuple[Path, Settings]:
    """Write the edited source into `folder`, unless there is nothing to edit.

    Returns its path, and settings whose samples fit it. Where the graph is cut, the source computes
    the new inputs from the user's samples, or else from a generated one.
    """
    if not any(getattr(settings, name) for name in INTERFACE_EDITS):
        return source, settings
    path = folder / source.name
    _write(source, settings, path)
    if not settings.cut_inputs:
        return path, settings
    samples = map(str, _samples_at_cut(source, settings, folder, generates_samples))
    verify = settings.verify.model_copy(update={"inputs": tuple(samples)})
    return path, settings.model_copy(update={"verify": verify})


def _write(source: Path, settings: Settings, path: Path) -> None:
    given = set[ir.Value]()

    def load() -> ir.Model:
        model = load_model(source)
        given.update(model.graph.inputs, model.graph.outputs)
        return model

    model, _ = prepare(load, settings.model_copy(update={"opset": None}))
    for value in model.graph.outputs:
        if value not in given and not value.is_graph_input():
            value.shape = None  # so that the shape which a result declares is checked by running
    list_weights_as_inputs(model)
    write_model(model, path)


def _samples_at_cut(
    source: Path, settings: Settings, folder: Path, generates: bool
) -> Iterator[Path]:
    from graphmill.engine.runtime.faults import RunError
    from graphmill.engine.runtime.samples import read_sample, sample_paths
    from graphmill.engine.verify import sample_inputs
    from graphmill.engine.verify.network import Network
    from graphmill.engine.verify.program import Program

    cuts, paths = settings.cut_inputs, sample_paths(settings.verify.inputs)
    network = Network(read_outline(source))
    samples = (read_sample(path, network, settings.dims) for path in paths)
    if not paths and generates:
        shapes = {name: sizes for name, sizes in settings.input_shapes.items() if name not in cuts}
        uncut = Settings(input_shapes=shapes, dims=settings.dims)
        generated = sample_inputs(prepare(partial(load_model, source), uncut)[0], settings)
        samples = (feeds for feeds in [generated] if feeds is not None)
    program = Program(network, settings.threads, settings.verify.libraries)
    for index, feeds in enumerate(samples):
        if isinstance(feeds, str):
            yield paths[index]  # it may name the new inputs itself
            continue
        try:
            values = {**feeds, **dict(program.run(feeds, [n for n in cuts if n not in feeds]))}
        except RunError:
            yield from paths[index : index + 1]
            continue
        arrays = {
            name: value.astype(str) if value.dtype == object else value
            for name, value in values.items()
            if isinstance(value, np.ndarray)
        }
        np.savez(path := folder / f"sample-{index}.npz", **arrays)  # type: ignore[arg-type]
        yield path


def freezing_advice(source: Path, ctx: Context) -> str | None:
    """What `freeze_weights` would gain over the result in `ctx`, found by trying it."""
    listed = sum(value.is_initializer() for value in ctx.model.graph.inputs)
    if not listed or ctx.model.ir_version < 4:  # before that version, all weights are constants
        return None
    names = (name for stage in ctx.settings.chain for name in stage_names(stage))
    chain = tuple(name for name in names if ctx.registry.find(name).rules)
    if not chain:
        return None
    frozen = ctx.settings.model_copy(update={"freeze_weights": True, "chain": chain})
    model = run_chain(partial(load_model, source), frozen, ctx.registry).context.model
    now, then = count_operators(ctx.model).total(), count_operators(model).total()
    if then >= now:
        return None
    return (
        f"{listed} weights are also inputs, so they cannot be folded; "
        f"--freeze-weights would leave {then} nodes instead of {now}"
    )
