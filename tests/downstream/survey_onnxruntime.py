"""Write the table of what each release of onnxruntime added, by asking the releases themselves.

    python -m tests.downstream.survey_onnxruntime PYTHON...

Each PYTHON has one minor release, the oldest first and with none left out.
"""

import json
import pickle
import subprocess
import sys
from collections import defaultdict

import numpy as np
import onnx
from onnx import helper

from graphmill.engine.runtime.releases import MICROSOFT, OPSETS, TABLE

ASK = """
import os, pickle, sys, numpy
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as state
ort.set_default_logger_severity(4)
def runs(model):
    try:
        session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
        return bool(session.run(None, {"x": numpy.ones((1, 32), "float32")}))
    except Exception:
        return False
probes = [(s, t) for s, t, model in pickle.load(sys.stdin.buffer) if runs(model)]
kernels = [(k.domain, k.op_name, k.version_range, k.type_constraints)
    for k in state.get_all_opkernel_def() if k.provider == "CPUExecutionProvider"]
formal = lambda values: [(value.name, value.typeStr) for value in values]
schemas = [(s.domain, s.name, s.since_version, list(s.attributes),
    formal(s.inputs), formal(s.outputs)) for s in state.get_all_operator_schema()]
pickle.dump((ort.__version__, probes, kernels, schemas), sys.stdout.buffer)
"""


def probe(node, ir_version=8, opsets=(), weights=()):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([node], "probe", [x], [y], weights)
    imports = [helper.make_opsetid(*opset) for opset in ({"": 13} | dict(opsets)).items()]
    model = helper.make_model(graph, ir_version=ir_version, opset_imports=imports)
    return model.SerializeToString()


def probes():
    """What no schema or list of kernels tells, with a model that runs only where it is there."""
    neg = helper.make_node("Neg", ["x"], ["y"])
    for number in range(8, onnx.IR_VERSION + 1):
        yield f"IR version {number}", "", probe(neg, number)
    for domain, newest in (("", onnx.defs.onnx_opset_version()), ("ai.onnx.ml", 9)):
        for number in range(3 if domain else 13, newest + 1):
            yield f"{OPSETS[domain]} {number}", "", probe(neg, opsets={domain: number})
    for bits in (2, 8):
        arrays = {"b": np.zeros((4, 1, 4 * bits), np.uint8), "s": np.ones(4, np.float32)}
        weights = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
        sizes = {"K": 32, "N": 4, "bits": bits, "block_size": 32, "accuracy_level": 4}
        node = helper.make_node("MatMulNBits", "xbs", "y", domain=MICROSOFT, **sizes)
        yield f"{MICROSOFT}.MatMulNBits-1", f"bits={bits}", probe(node, 8, {MICROSOFT: 1}, weights)


def features(found, kernels, schemas):
    """Everything that one release has, as (subject, trait), with whether the table needs it."""
    yield from ((feature, True) for feature in found)
    by_operator = defaultdict(list)
    for domain, name, versions, types in kernels:
        by_operator[domain, name].append((versions, types))
    for domain, name, since, attributes, inputs, outputs in schemas:
        subject = f"{domain}.{name}-{since}".lstrip(".")
        if is_function(domain, name, since):
            yield (subject, ""), True
        elif domain in ("", "ai.onnx.ml", MICROSOFT):
            places = {f"input {n}": formal for n, formal in enumerate(inputs)}
            places |= {f"output {n}": formal for n, formal in enumerate(outputs)}
            # A standard schema never changes, and onnxruntime's own grow.
            parts = [] if onnx.defs.has(name, domain) else [*attributes, *places]
            for (first, last), types in by_operator[domain, name]:
                if first == since or first < since <= last < 1000:
                    traits = dict.fromkeys(["", *parts], True) | dict(typed(places, types))
                    yield from (((subject, trait), listed) for trait, listed in traits.items())


def typed(places, types):
    """The types that a kernel takes at each place. Of places that share one, the first will do."""
    yield from ((f"any {at}", False) for at, formal in places.items() if not {*formal} & {*types})
    for constraint, names in types.items():
        tensors = [name[7:-1] for name in names if name.startswith("tensor(")]
        # Without a kernel for float16, onnxruntime casts to float and back.
        tensors += ["float16"] * ("float" in tensors)
        sharing = [at for at, formal in places.items() if constraint in formal]
        yield from ((f"{tensor} {at}", at == sharing[0]) for tensor in tensors for at in sharing)


def is_function(domain, name, since):
    """Where it has no kernel for such an operator, onnxruntime runs the standard's definition."""
    if not onnx.defs.has(name, since, domain):
        return False
    schema = onnx.defs.get_schema(name, since, domain)
    return schema.has_function or schema.has_context_dependent_function


def main(pythons):
    request, since, unconstrained = pickle.dumps(list(probes())), {}, {}
    for python in pythons:
        answer = subprocess.run([python, "-c", ASK], input=request, capture_output=True, check=True)
        version, *facts = pickle.loads(answer.stdout)
        release, known = tuple(map(int, version.split(".")[:2])), {}
        is_listed = dict(features(*facts))
        for subject, trait in is_listed:
            # A kernel that named no types for an input is taken to have had those named now.
            untyped = unconstrained.get((subject, trait.partition(" ")[2]), release)
            known[subject, trait] = since.get((subject, trait), untyped)
        unconstrained = {(s, t[4:]): first for (s, t), first in known.items() if t[:4] == "any "}
        kept = {
            (s, t): v for (s, t), v in since.items() if (s, t.partition(" ")[2]) in unconstrained
        }
        since = known | kept
    table = defaultdict(dict)
    for (subject, trait), release in sorted(since.items()):
        # The table leaves out what another entry implies.
        operator, _, opset = subject.rpartition("-")
        domain = operator.rpartition(".")[0]
        implied = [min(since.values())]
        if operator:
            implied.append(since.get((f"{OPSETS.get(domain)} {opset}", ""), (0, 0)))
            implied.append(since.get((subject, ""), (0, 0)) if trait else (0, 0))
        if release > max(implied) and is_listed.get((subject, trait)):
            table[subject][trait] = "{}.{}".format(*release)
    lines = [f"{json.dumps(subject)}: {json.dumps(traits)}" for subject, traits in table.items()]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
