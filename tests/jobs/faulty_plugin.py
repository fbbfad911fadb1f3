"""A pass that logs each model that it sees, and misbehaves as the model's metadata says."""

import ctypes
import os
import subprocess
import threading
import time
from pathlib import Path

import onnx_ir as ir

from graphmill.engine import hookimpl

LEFTOVERS = {
    "memory": lambda: b"x" * (100 << 20),
    "a thread": lambda: threading.Thread(target=time.sleep, args=(1000,)).start(),
    "a process": lambda: subprocess.Popen(["sleep", "1000"]),
    "a file open": lambda: os.open(os.devnull, os.O_RDONLY),
    "the folder": lambda: os.chdir("/"),
    "a variable": lambda: os.environ.update(LEFT="behind"),
    "a crash": lambda: "crash",
    "an error": lambda: "raise",
}
left_behind = []


def crash_on_empty_inputs():
    """Stand in for a kernel of onnxruntime that does."""
    from graphmill.engine.verify import files

    def run(session, feeds, *rest, real=files.run_session):
        return real(session, feeds, *rest) if feeds["x"].size else ctypes.string_at(0)

    files.run_session = run
    os.environ["FRAGILE"] = "so that this child is not used again"


def faulty(ctx):
    """Misbehave on request."""
    about = ctx.model.metadata_props
    desk = Path(about["desk"])
    with (desk / "seen").open("a") as log:
        log.write(f"{about['name']} {os.getpid()}\n")
    while (desk / f"{about['name']}.gate").exists():
        time.sleep(0.05)
    fault = about.get("fault", "")
    if "crash" in left_behind or fault == "segfault":
        ctypes.string_at(0)
    elif fault == "hang":
        (desk / "grandchild").write_text(str(subprocess.Popen(["sleep", "1000"]).pid))
        while True:
            ctypes.PyDLL(None).sleep(1000)  # in native code, and holding the interpreter's lock
    elif fault == "memory":
        hoard = b"x" * (600 << 20)
        time.sleep(len(hoard))
    elif "raise" in left_behind:
        raise RuntimeError("spoilt by an earlier model")
    elif fault.startswith("leave "):
        left_behind.append(LEFTOVERS[fault.removeprefix("leave ")]())
    elif fault == "forked":
        hoard = b"x" * (200 << 20)
        if not (pid := os.fork()):
            time.sleep(0.5)
            os._exit(0)
        os.waitpid(pid, 0)
    elif fault == "fragile":
        crash_on_empty_inputs()
    elif fault == "emit":
        ctx.emit(".plan/rank0.txt", about["name"])
    elif fault == "bulky":
        ctx.emit(".bulk", bytes(8 << 20))
    elif fault == "leak":
        raise RuntimeError(f"denied for {os.environ['AWS_SECRET_ACCESS_KEY']}")
    elif fault == "wrong":
        for node in ctx.model.graph:
            if node.op_type == "Tanh":
                node.op_type = "Sigmoid"
                ctx.count("wrong")


def coarse(ctx):
    """Saturate the input at 8, which is a loss only for large values."""
    graph = ctx.model.graph
    limits = [ir.node("Constant", [], {"value_float": limit}) for limit in (-8.0, 8.0)]
    product = next(node for node in graph if node.op_type in ("MatMul", "Gemm"))
    clip = ir.node("Clip", [product.inputs[0], *(limit.outputs[0] for limit in limits)])
    graph.insert_before(product, [*limits, clip])
    product.replace_input_with(0, clip.outputs[0])
    ctx.count("coarse")


@hookimpl
def register_passes(registry):
    registry.transform("faulty", faulty, once=True)
    registry.transform("coarse", coarse, once=True, phase="lossy")
