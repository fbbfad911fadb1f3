"""The coverage gate: what no held-out sample ran must be as it was.

The accuracy gate can only see a change that reaches an output.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from graphmill.engine.gates.reach import find_unreached
from graphmill.engine.gates.trial import Trial
from graphmill.engine.model.graphs import op_name
from graphmill.engine.model.load import load_model
from graphmill.engine.model.tensors import chunks, constant
from graphmill.engine.result import Judgement


def judge_coverage(trial: Trial) -> Judgement:
    """Refuse a lossy candidate that differs from its parent in what the samples did not run."""
    key = f"coverage of {trial.baseline}"
    if key not in trial.memo:
        trial.memo[key] = _unreached_work(trial.baseline, trial, with_products=True)
    before = trial.memo[key]
    after = _unreached_work(trial.candidate, trial, with_products=bool(before))
    if changed := (after - before) or (before - after):
        (operator, _), count = next(iter(changed)), changed.total()
        reason = f"{count} changed nodes, such as a {operator}, ran on no held-out sample"
        return Judgement(passed=False, reason=reason, evidence={"changed": count})
    count = before.total()
    reason = f"{count} nodes that no held-out sample runs stay as they were" if count else ""
    return Judgement(passed=True, reason=reason, evidence={"unreached": count})


def _unreached_work(path: Path, trial: Trial, with_products: bool) -> Counter[tuple[str, bytes]]:
    """Each unreached node, by a digest of what it computes from the values that were reached."""
    digests: dict[ir.Value | None, bytes] = {None: b"none"}
    work = Counter[tuple[str, bytes]]()

    def digest_of(value: ir.Value | None) -> bytes:
        if value not in digests and (tensor := constant(value)) is not None:
            digests[value] = _tensor_digest(tensor)
        return digests.get(value, b"reached")

    model = load_model(path)
    for node in find_unreached(model, trial.samples, trial.target, with_products=with_products):
        inputs = [digest_of(value) for value in node.inputs]
        to_float = node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT
        if inputs == [b"reached"] and (to_float or node.op_type == "Identity"):
            continue  # it hands the branch its input as the parent had it
        digest = hashlib.sha256(repr((op_name(node), inputs, [*_attributes(node)])).encode())
        digests |= {value: digest.digest() + b"%d" % at for at, value in enumerate(node.outputs)}
        work[node.op_type, digest.digest()] += 1
    return work


def _attributes(node: ir.Node) -> Iterator[object]:
    for name, attribute in sorted(node.attributes.items()):
        if attribute.type is ir.AttributeType.TENSOR:
            yield name, _tensor_digest(attribute.value)
        elif attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            yield name, attribute.value


def _tensor_digest(tensor: ir.TensorProtocol) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode())
    if tensor.dtype is ir.DataType.STRING:
        digest.update(repr(tensor.numpy().tolist()).encode())
    else:
        for chunk in chunks(tensor):
            digest.update(chunk)
    return digest.digest()
