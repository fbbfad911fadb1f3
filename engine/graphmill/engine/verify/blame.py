"""Finding the pass, and the rule, after which a result was wrong or could not be checked.

Passes are deterministic, so the chain is replayed and checked after each pass. A pass of rules is
then run again on a copy of the model that it was given, and stopped after fewer and fewer rewrites,
until a binary search has found the first bad one. The segment that it changed is saved as a small
example of the fault.
"""

import copy
import io
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine.errors import ConfigError
from graphmill.engine.model.graphs import sort_model
from graphmill.engine.model.protos import Outline
from graphmill.engine.model.save import outline_model, write_model
from graphmill.engine.passes.chain import Chain, Stage
from graphmill.engine.passes.context import Context, Retries
from graphmill.engine.passes.registry import Pass
from graphmill.engine.result import Blame
from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.submodel import submodel
from graphmill.engine.runtime.values import type_of
from graphmill.engine.verify.check import Report, Verifier
from graphmill.engine.verify.network import Network, NetworkStep
from graphmill.engine.verify.reference import Reference
from graphmill.engine.verify.segments import Segmenter

MAX_BYTES = 64 << 20
"""The weights of either model, and likewise the inputs."""


@dataclass(frozen=True)
class Fault:
    blame: Blame
    skip: str
    """The rule or pass to leave out."""
    reproducer: bytes | None


@dataclass(frozen=True)
class _Snapshot:
    """The model at some moment of a replay, and the report on it."""

    outline: Outline | None
    report: Report


@dataclass(frozen=True)
class _BadPass:
    """One run of a pass that turned a good model into a bad one."""

    step: Pass
    options: Any
    start: Context | None
    """For a pass of rules, a copy of the context that it was given."""
    rewrites: list[str]
    before: _Snapshot
    after: _Snapshot


class _Stop(BaseException):
    """Ends a replay. It is not an Exception, which the chain would take for a pass's failure."""


def find_fault(
    load: Callable[[], ir.Model],
    chain: Chain,
    verifier: Verifier,
    report: Report,
    retries: Retries | None = None,
) -> Fault | None:
    """Find the first edit after which the model gets the verdict of `report`, if one does."""
    # Some faults show only from end to end or in the saved file, which is slower to check.
    for saves in (False, True) if report.verdict == "failed" else (False,):
        if fault := _FaultSearch(load, chain, verifier, report, saves, retries).run():
            return fault
    return None


def report_of(check: Callable[[], Report]) -> Report:
    """Run `check`. A result that cannot even be saved and read again has failed."""
    try:
        return check()
    except (ConfigError, MemoryError, OSError):
        raise
    except Exception as error:
        return Report("failed", f"the result is not a valid model: {error}", value="")


@dataclass
class _FaultSearch:
    load: Callable[[], ir.Model]
    chain: Chain
    verifier: Verifier
    wanted: Report
    saves: bool
    retries: Retries | None
    """Holds what a pass has measured, so that it chooses the same again."""

    def run(self) -> Fault | None:
        if not (turn := self._first_bad_pass()):
            return None
        step, rewrites = turn.step, turn.rewrites
        rule = rewrites[0] if len(set(rewrites)) == 1 else None
        if step.rules:
            rule, turn = self._first_bad_rewrite(turn)
        report = turn.after.report
        blame = Blame(
            pass_name=step.name,
            rule=rule,
            plugin=self.chain.registry.owner_of_form(rule) or step.plugin,
            value=report.value or "",
            reason=report.reason or "",
            is_wrong=report.verdict == "failed",
        )
        skip = next((known.name for known in step.rules if known.name == rule), step.name)
        if turn.before.outline is None or turn.after.outline is None or not report.value:
            return Fault(blame, skip, None)
        before = Network(turn.before.outline, self.verifier.source)
        after = Network(turn.after.outline, self.verifier.source)
        return Fault(blame, skip, reproducer(self.verifier.reference, before, after, report.value))

    def _is_bad(self, state: _Snapshot) -> bool:
        if self.wanted.verdict == "failed":
            return state.report.verdict == "failed"
        return state.report.is_local

    def _first_bad_pass(self) -> _BadPass | None:
        """Replay the chain, and stop after the first pass that leaves a bad model."""
        found: _BadPass | None = None
        good: _Snapshot | None = None

        def watch(step: Pass, ctx: Context, options: Any) -> Any:
            nonlocal found, good
            if self._is_bad(good := good or self._inspect(ctx.model)):
                raise _Stop  # it was bad before the first pass
            start, rewrites = ctx._fork() if step.rules else None, list[str]()
            returned = _run_counting(step, ctx, options, rewrites.append)
            if rewrites or not step.rules:  # a pass written by hand may edit without counting
                if self._is_bad(state := self._inspect(ctx.model)):
                    found = _BadPass(step, options, start, rewrites, good, state)
                    raise _Stop
                good = state
            return returned

        def watched(stage: Stage) -> Stage:
            steps = (
                (replace(step, run=partial(watch, step)), given) for step, given in stage.steps
            )
            return replace(stage, steps=tuple(steps))

        with suppress(_Stop):
            replace(self.chain, stages=[*map(watched, self.chain.stages)]).run(
                self.load, self.retries
            )
        return found

    def _first_bad_rewrite(self, turn: _BadPass) -> tuple[str, _BadPass]:
        """The rule of the first bad rewrite, and the models just before and after that rewrite."""
        good, bad = 0, len(turn.rewrites)
        while bad - good > 1:
            state = self._after_rewrites(turn, middle := (good + bad) // 2)
            if self._is_bad(state):
                bad, turn = middle, replace(turn, after=state)
            else:
                good, turn = middle, replace(turn, before=state)
        return turn.rewrites[bad - 1], turn

    def _after_rewrites(self, turn: _BadPass, limit: int) -> _Snapshot:
        assert turn.start
        ctx, rewrites = turn.start._fork(), list[str]()

        def count(rule: str) -> None:
            rewrites.append(rule)
            if len(rewrites) == limit:
                raise _Stop

        with suppress(_Stop):
            _run_counting(turn.step, ctx, turn.options, count)
        return self._inspect(ctx.model)

    def _inspect(self, model: ir.Model) -> _Snapshot:
        outline = None

        def check() -> Report:
            nonlocal outline
            sort_model(model)
            outline = outline_model(model)
            if not self.saves:  # checking edits the outline, which a reproducer may still need
                return self.verifier.check_graph(
                    replace(outline, proto=copy.deepcopy(outline.proto))
                )
            with tempfile.TemporaryDirectory() as folder:
                return self.verifier.check_file(write_model(model, Path(folder, "result.onnx"))[-1])

        report = report_of(check)
        return _Snapshot(outline, report)


def _run_counting(step: Pass, ctx: Context, options: Any, counted: Callable[[str], None]) -> Any:
    """Run a pass, and call `counted` after each edit that it records."""

    def count(rule: str, times: int = 1) -> None:
        Context.count(ctx, rule, times)
        if times:
            counted(rule)

    ctx.count = count  # type: ignore[method-assign]
    try:
        return step.run(ctx, options)
    finally:
        del ctx.count


def reproducer(reference: Reference, before: Network, after: Network, value: str) -> bytes | None:
    """A zip of `before.onnx`, `after.onnx` and `inputs.npz`, if the fault lies in a small part.

    The part is cut out at values that have one name in the source, `before` and `after`.
    """
    pairs = {name: name for name in (*after.inputs, *after.outputs, *after.maker)}
    pairs = {n: n for n in pairs if n in before.maker or n in before.inputs or n in after.outputs}
    changed = Segmenter(before, after).find(pairs).changed
    cuts = before.varying & after.varying & reference.program.network.varying
    readers = [name for step in after.steps if value in step.reads for name in step.makes]
    output = next((n for n in (value, *readers, *changed) if n in changed and n in cuts), None)
    if reference.latest is None or output not in before.maker.keys() & after.maker:
        return None
    parts = [(network, network.needed([output], cuts)) for network in (before, after)]
    reads = (name for _, steps in parts for step in steps for name in step.reads)
    inputs = [name for name in dict.fromkeys(reads) if name in cuts and name != output]
    try:
        samples = [reference.latest, *reference.samples]
        values = [reference.values(sample, [*inputs, output]) for sample in samples]
        types = _types([*inputs, output], values)
    except RunError:
        return None
    arrays = {name: values[0][name] for name in inputs}
    sizes = [sum(t.nbytes for t in _weights(*part, cuts).values()) for part in parts]
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        return None
    if max(*sizes, sum(array.nbytes for array in arrays.values())) > MAX_BYTES:
        return None
    types[output].tensor_type.ClearField("shape")  # the two may disagree on it
    old, new = (_model(*part, cuts, types, output) for part in parts)
    archive = _zip({f"{name}.npy": _npy(array) for name, array in arrays.items()})
    return _zip({"before.onnx": old, "after.onnx": new, "inputs.npz": archive})


def _types(names: list[str], samples: Sequence[Mapping[str, Any]]) -> dict[str, onnx.TypeProto]:
    """The values' types. Dimensions that vary together between samples share a name."""
    types, symbols = {}, dict[tuple[int, ...], str]()
    for name in names:
        types[name] = type_of(samples[0][name])
        shapes = [getattr(sample[name], "shape", ()) for sample in samples]
        for dim, sizes in zip(
            types[name].tensor_type.shape.dim, zip(*shapes, strict=False), strict=False
        ):
            if len(set(sizes)) == 1:
                dim.dim_value = sizes[0]
            else:
                dim.dim_param = symbols.setdefault(sizes, f"d{len(symbols)}")
    return types


def _weights(
    network: Network, steps: list[NetworkStep], cuts: set[str]
) -> dict[str, ir.TensorProtocol]:
    reads = (name for step in steps for name in step.reads if name not in cuts)
    return {name: network.constants[name] for name in reads if name in network.constants}


def _model(
    network: Network,
    steps: list[NetworkStep],
    cuts: set[str],
    types: Mapping[str, onnx.TypeProto],
    output: str,
) -> bytes:
    inputs = {name: declared for name, declared in types.items() if name != output}
    sparse = {n: network.sparse[n] for step in steps for n in step.reads if n in network.sparse}
    model = submodel(
        (step.node for step in steps),
        inputs=inputs,
        constants={**_weights(network, steps, cuts), **sparse},
        outputs=[output],
        opsets=network.opsets,
        functions=network.model.functions,
    )
    model.graph.output[0].type.CopyFrom(types[output])
    for node in model.graph.node:
        node.output[:] = [f"{name} (unused)" if name in inputs else name for name in node.output]
    return bytes(model.SerializeToString())


def _npy(array: np.ndarray[Any, Any]) -> bytes:
    """Encode an array. Objects and ml_dtypes get a plain type, which reading a sample undoes."""
    plain = {"O": str, "V": np.float32}.get(array.dtype.kind, array.dtype)
    np.save(file := io.BytesIO(), array.astype(plain))
    return file.getvalue()


def _zip(members: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # dated 1980: same fault, same bytes
    return file.getvalue()
