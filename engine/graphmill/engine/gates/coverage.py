"""The coverage gate: what no held-out sample ran must be as it was.

The accuracy gate can only see a change that reaches an output. A node is unreached if it is in a
branch that no sample takes, if it only ever gets empty tensors, or if only such nodes read it.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from graphmill.engine.gates.trial import Trial
from graphmill.engine.model.graphs import bodies, op_name, subgraphs, walk
from graphmill.engine.model.load import load_model
from graphmill.engine.model.tensors import chunks, constant
from graphmill.engine.result import Judgement
from graphmill.engine.rewrite.graph_editor import GraphEditor, expose
from graphmill.engine.runtime.target import Target
from graphmill.engine.samples.dataset import Dataset

_FEWEST_SAMPLES, _BUDGET_S = 12, 30.0
"""Half of the accuracy gate's time, so that every sample that counts here is judged there."""
_SELECTIONS = {"NonZero", "Compress"}
_LEAST_WEIGHTS = 64
_OPEN_TO_PROBES = {"If", "Loop", "Scan"}

_Place = ir.Graph | ir.Node | tuple[ir.Node, int]
"""What a probe watches: a subgraph, a node that may get no rows, or one side of a Where."""


def judge_coverage(trial: Trial) -> Judgement:
    """Refuse a lossy candidate that differs from its parent in what the samples did not run."""
    key = f"coverage of {trial.baseline}"
    if key not in trial.memo:
        trial.memo[key] = _unreached_work(load_model(trial.baseline), trial)
    before, after = trial.memo[key], _unreached_work(load_model(trial.candidate), trial)
    if changed := (after - before) or (before - after):
        (operator, _), count = next(iter(changed)), changed.total()
        reason = f"{count} changed nodes, such as a {operator}, ran on no held-out sample"
        return Judgement(passed=False, reason=reason, evidence={"changed": count})
    count = before.total()
    reason = f"{count} nodes that no held-out sample runs stay as they were" if count else ""
    return Judgement(passed=True, reason=reason, evidence={"unreached": count})


def unreached_nodes(model: ir.Model, samples: Dataset, target: Target) -> set[ir.Node]:
    """The nodes that a lossy pass must leave as they are, with the weights that they read."""
    copy = model.clone()
    originals = dict(zip(walk(copy.graph), walk(model.graph), strict=True))
    return {originals[node] for node in _unreached(copy, samples, target) if node in originals}


def _unreached_work(model: ir.Model, trial: Trial) -> Counter[tuple[str, bytes]]:
    """Each unreached node, by a digest of what it computes from the values that were reached."""
    digests: dict[ir.Value | None, bytes] = {None: b"none"}
    work = Counter[tuple[str, bytes]]()

    def digest_of(value: ir.Value | None) -> bytes:
        if value not in digests and (tensor := constant(value)) is not None:
            digests[value] = _tensor_digest(tensor)
        return digests.get(value, b"reached")

    for node in _unreached(model, trial.samples, trial.target):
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


def _unreached(model: ir.Model, samples: Dataset, target: Target) -> list[ir.Node]:
    """The unreached nodes in order. It edits `model` to find them, but not those nodes."""
    if not any(_places(body) for body in bodies(model)):
        return []
    if model.functions:
        InlinePass()(model)
    nodes, outputs = [*walk(model.graph)], [*model.graph.outputs]
    ends = {graph: [*graph.outputs] for node in nodes for graph in subgraphs(node)}
    idle = _idle_places(model, samples, target)
    reached, pending = set[ir.Node](), outputs
    while pending:
        if (node := pending.pop().producer()) is None or node in reached or node in idle:
            continue
        reached.add(node)
        pending += [v for at, v in enumerate(node.inputs) if v and (node, at) not in idle]
        pending += [v for graph in subgraphs(node) if graph not in idle for v in ends[graph]]
    return [node for node in nodes if node not in reached and node.op_type != "Constant"]


def _places(graph: ir.Graph) -> list[_Place]:
    """The places that a run may pass by."""
    nodes, places = [*walk(graph)], list[_Place]()
    selects = any(node.op_type in _SELECTIONS for node in nodes)
    for node in nodes:
        weights = [constant(value) for value in node.inputs]
        # An operator such as BeamSearch always runs its own subgraphs.
        places += subgraphs(node) if op_name(node) in (*_OPEN_TO_PROBES, "SequenceMap") else []
        if node.op_type == "Where" and weights[1] is None and weights[2] is None:
            is_size = (dtype := node.outputs[0].dtype) and not dtype.is_floating_point()
            places += [] if is_size else [(node, 1), (node, 2)]
        elif selects and None in weights and any(w and w.size >= _LEAST_WEIGHTS for w in weights):
            places.append(node)
    return places


def _idle_places(model: ir.Model, samples: Dataset, target: Target) -> set[_Place]:
    """Add a probe to each place, and play the samples until each has been passed, if ever."""
    editor, places = GraphEditor(model, "coverage"), _places(model.graph)
    owners = {graph: node for node in walk(model.graph) for graph in subgraphs(node)}
    idle, probes = set(places), {}
    for place in places:
        node = place[0] if isinstance(place, tuple) else place
        graph = node if isinstance(node, ir.Graph) else node.graph
        if isinstance(graph, ir.Graph) and _can_probe(graph, owners):
            signal = editor.op("Identity", _signal(editor, place))
            graph.extend(editor.take())
            probes[place] = signal.producer(), signal
    names = dict(zip(probes, expose(model, [*probes.values()], peaks=True), strict=True))  # type: ignore[list-item]
    run, deadline = target.load(model) if names else None, time.process_time() + _BUDGET_S

    def watched(feeds: dict[str, object]) -> dict[str, object]:
        assert run
        outputs = dict(run(feeds))
        idle.difference_update(place for place, name in names.items() if outputs[name] > 0)
        return outputs

    for index, script in enumerate(samples.held_out.scripts):
        is_late = index >= _FEWEST_SAMPLES and time.process_time() > deadline
        if is_late or idle.isdisjoint(names):
            break
        for _ in script.play(watched):  # type: ignore[arg-type]
            pass
    return idle


def _can_probe(graph: ir.Graph, owners: dict[ir.Graph, ir.Node]) -> bool:
    """A place that cannot be watched counts as idle."""
    while owner := owners.get(graph):
        if op_name(owner) not in _OPEN_TO_PROBES or not isinstance(owner.graph, ir.Graph):
            return False
        graph = owner.graph
    return True


def _signal(editor: GraphEditor, place: _Place) -> ir.Value:
    """A value that is not all zeros when the place is passed."""
    if isinstance(place, ir.Graph):
        return editor.constant(np.float32(1), "one")
    if isinstance(place, ir.Node):
        return editor.op("Size", place.outputs[0])
    node, side = place
    return editor.op("Identity" if side == 1 else "Not", node.inputs[0])
