"""The source with the interface that the user asked for, and the samples that fit it."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from graphmill.engine.model.graphs import count_operators
from graphmill.engine.model.load import load_model, read_outline
from graphmill.engine.model.save import write_model
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.passes.context import Context
from graphmill.engine.passes.prepare import list_weights_as_inputs, prepare
from graphmill.engine.passes.registry import Registry
from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.values import Feeds
from graphmill.engine.samples.dataset import Dataset, reader_for
from graphmill.engine.samples.readers import Misfit, sample_paths
from graphmill.engine.samples.requests import Requests, fit
from graphmill.engine.settings import INTERFACE_EDITS, Settings, stage_names
from graphmill.engine.verify.check import generated_inputs


@dataclass(frozen=True)
class OpenedSource:
    """A model as the user gave it, with what gates compare its candidates with."""

    path: Path
    reference: Path
    """The source with any inputs and outputs that the user asked for, and no other change."""
    samples: Dataset


@contextmanager
def open_source(
    path: Path, settings: Settings, registry: Registry, scratch: Path | None = None
) -> Iterator[OpenedSource]:
    """Prepare the source for one build or judgement, in which its samples are read only once."""
    with tempfile.TemporaryDirectory(prefix="graphmill-", dir=scratch) as folder:
        reference = path
        if any(getattr(settings, name) for name in INTERFACE_EDITS):
            _write(path, settings, reference := Path(folder, path.name))
        has_requests = settings.verify.inputs or (settings.cut_inputs and settings.goal == "exact")
        samples = Dataset(
            partial(load_model, reference),
            settings,
            partial(_read, path, settings, registry) if has_requests else None,
            reference,
            path.parent,
            lambda: _generate(path, settings),
        )
        with samples.in_use():
            yield OpenedSource(path, reference, samples)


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


def _read(source: Path, settings: Settings, registry: Registry, requests: Requests) -> None:
    """Add the user's requests. Where the graph is cut, the source computes the new inputs."""
    readers, given = registry.sample_readers(), settings.verify.inputs
    read, complete = reader_for(load_model(source), readers, source.parent), _cut(source, settings)
    requests.read(sample_paths(given, readers), lambda path: map(complete, read(path)))
    if not given and (generated := _generate(source, settings)):
        with suppress(Misfit):  # verification then generates inputs at the cut itself
            requests.add(source, generated)


def _generate(source: Path, settings: Settings) -> Feeds | None:
    """Made-up inputs. Those at a cut come from the source, so that their values are plausible."""
    shapes = {
        n: sizes for n, sizes in settings.input_shapes.items() if n not in settings.cut_inputs
    }
    uncut = Settings(input_shapes=shapes, dims=settings.dims)
    feeds = generated_inputs(prepare(partial(load_model, source), uncut)[0], settings)
    return feeds and _cut(source, settings)(feeds)


def _cut(source: Path, settings: Settings) -> Callable[[Feeds], Feeds]:
    """A function that adds the values at the cut to a request of the source."""
    if not settings.cut_inputs:
        return lambda arrays: arrays
    from graphmill.engine.verify.network import Network
    from graphmill.engine.verify.program import Program

    inputs = list(load_model(source).graph.inputs)
    program = Program(Network(read_outline(source)), settings.threads, settings.verify.libraries)

    def complete(arrays: Feeds) -> Feeds:
        with suppress(Misfit, RunError):  # the request may name the new inputs itself
            feeds = fit(arrays, inputs, settings.dims, source.name)
            wanted = [name for name in settings.cut_inputs if name not in feeds]
            return {**arrays, **dict(program.run(feeds, wanted))}
        return arrays

    return complete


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
