"""Plan nine graphs, beside ONE's single-use rule, and run each inside its arena.

Usage: memory_plans.py CORPUS [NAME...]
"""

import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from graphmill.engine import Effort, Settings, Shapes, load_plugins, open_session, sample_inputs
from graphmill.engine.model.load import load_model
from graphmill.engine.model.save import to_proto
from graphmill.engine.passes.chain import run_chain
from graphmill.plugins.inplace.check import check_plan
from graphmill.plugins.inplace.execute import run_in_arena
from graphmill.plugins.inplace.options import Inplace
from graphmill.plugins.inplace.planner import make_plan

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
CNNS = ["resnet50", "densenet121", "inception_v1", "inception_v2", "shufflenet", "squeezenet"]
TRANSFORMERS = {
    "minilm_hub": {"batch_size": 1, "sequence_length": 128},
    "dinov2_ts": {"batch": 1},
    "whisper_encoder_dynamo": {"batch": 2},
}


def randomize_weights(model):
    """The light models fill each weight with one number, which would hide mistakes."""
    rng = np.random.default_rng(0)
    for node in [node for node in model.graph if node.op_type == "ConstantOfShape"]:
        shape = node.inputs[0].const_value.numpy()
        if len(shape) > 1:
            data = rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]))
        else:
            data = rng.uniform(0.3, 0.7, shape)
        weight = node.outputs[0]
        stored = ir.val(weight.name, const_value=ir.tensor(data.astype(np.float32)))
        weight.replace_all_uses_with(stored)
        model.graph.remove(node, safe=True)
        model.graph.register_initializer(stored)
    for value in [value for value in model.graph.inputs if value.const_value is not None]:
        model.graph.inputs.remove(value)
    model.ir_version = 4
    return model


def load(name, corpus):
    if name in CNNS:
        settings, path = Settings(chain=()), LIGHT / f"light_{name}.onnx"
    else:
        settings, path = Settings(chain=("fold",), dims=TRANSFORMERS[name]), corpus / f"{name}.onnx"
    model = run_chain(lambda: load_model(path), settings, load_plugins()).context.model
    return randomize_weights(model) if name in CNNS else model


def measure(name, model):
    options = Inplace(overwrite_inputs=True)
    start = time.process_time()
    shapes = Shapes(model)
    plan = make_plan(model, shapes, options, Effort.within(options.time_limit_s))
    check_plan(model, shapes, options, plan)
    seconds = time.process_time() - start
    one = Inplace(overwrite_inputs=True, policy="single-use", order="keep")
    baseline = make_plan(model, shapes, one, Effort.within(one.time_limit_s))
    feeds = sample_inputs(model, Settings(), {})
    ordinary = open_session(to_proto(model).SerializeToString()).run(None, feeds)
    outputs = run_in_arena(model, plan, feeds)
    exact = all(
        a.tobytes() == b.tobytes() and np.isfinite(a).all()
        for a, b in zip(ordinary, outputs, strict=True)
    )
    sizes = [plan.no_reuse_bytes, baseline.arena_bytes, plan.arena_bytes, plan.lower_bound_bytes]
    cells = [f"{size / 1024:,.1f}" for size in sizes]
    print(name, *cells, len(plan.unplanned), f"{seconds:.2f}", exact, sep=" | ", flush=True)


if __name__ == "__main__":
    print("graph | no reuse KiB | single-use | arena | bound | unplanned | CPU s | bit-exact")
    for name in sys.argv[2:] or [*CNNS, *TRANSFORMERS]:
        measure(name, load(name, Path(sys.argv[1])))
