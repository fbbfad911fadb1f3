"""Judge any lossy model against its source, whatever made it."""

from pathlib import Path

import onnx_ir as ir

from graphmill.engine.build.source import open_source
from graphmill.engine.errors import ConfigError, ModelError
from graphmill.engine.gates.accuracy.gate import judge_accuracy
from graphmill.engine.gates.coverage import judge_coverage
from graphmill.engine.gates.reach import unreached_nodes
from graphmill.engine.gates.trial import Trial
from graphmill.engine.model.load import load_model, read_outline
from graphmill.engine.model.tensors import constant
from graphmill.engine.passes.registry import Registry, load_plugins
from graphmill.engine.result import Judgement
from graphmill.engine.runtime.faults import Mismatch
from graphmill.engine.runtime.sessions import runtime_message
from graphmill.engine.settings import Settings
from graphmill.engine.verify.interface import check_interface
from graphmill.engine.verify.network import Network


def judge_pair(
    source: Path, result: Path, settings: Settings, registry: Registry | None = None
) -> Judgement:
    """Judge `result` on all the samples of `settings`, as a build judges a lossy candidate.

    If it passes but differs in nodes that no sample ran, the evidence counts them as `unjudged`.
    Raises ConfigError if the samples are too few, and ModelError if a file is no model.
    """
    registry = registry or load_plugins()
    with open_source(source, settings, registry) as opened:
        before = Network(read_outline(reference := opened.reference))
        after = Network(read_outline(result), like=before)
        if opened.samples.shortage:
            raise ConfigError(f"{source}: {opened.samples.shortage}")
        opened.samples._hold_out_all()
        trial = Trial(reference, reference, reference, result, "lossy", settings, registry)
        try:
            check_interface(before, after, settings.dims)
            judgement = _judge(trial)
        except Mismatch as mismatch:
            judgement = Judgement(passed=False, reason=mismatch.reason)
        except (ConfigError, ModelError, MemoryError, OSError):
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            judgement = Judgement(passed=False, reason=f"it fails: {runtime_message(error)}")
        judgement.evidence["rejected"] = opened.samples.rejected
    return judgement.model_copy(update={"gate": "accuracy", "phase": "lossy"})


def _judge(trial: Trial) -> Judgement:
    """Exact rewrites change unreached nodes too, so only a loss of precision there is refused."""
    accuracy = judge_accuracy(trial)
    if not accuracy.passed or (coverage := judge_coverage(trial)).passed:
        return accuracy
    if _narrow_types(trial.candidate, trial) - _narrow_types(trial.source, trial):
        return coverage
    evidence = accuracy.evidence | {"unjudged": coverage.evidence["changed"]}
    return Judgement(passed=True, reason=f"{accuracy.reason}; {coverage.reason}", evidence=evidence)


def _narrow_types(path: Path, trial: Trial) -> set[ir.DataType]:
    """The types of under 32 bits that the unreached nodes read as constants or convert to."""
    types = set[ir.DataType]()
    for node in unreached_nodes(load_model(path), trial.samples, trial.target):
        types.update(tensor.dtype for tensor in map(constant, node.inputs) if tensor is not None)
        if node.op_type == "Cast":
            types.add(ir.DataType(node.attributes.get_int("to", 1)))
    others = (ir.DataType.BOOL, ir.DataType.STRING)
    return {dtype for dtype in types if dtype not in others and dtype.bitwidth < 32}
