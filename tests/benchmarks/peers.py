"""Nodes, bytes, cost, latency and session start of Graphmill's results beside its peers'.

    python -m tests.benchmarks.peers CORPUS [NAME ...] [--peers ort_basic onnxsim onnxslim]

CORPUS holds NAME.onnx and NAME.inputs.npz. Every optimizer runs in a fresh process on one thread,
without verification. Results then run in onnxruntime at its default optimization level on one
thread, in turns, and the least CPU time of each counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
OURS = "from graphmill.jobs.cli import main; main(['optimize', src, '-o', dst, '--no-verify', %s])"
PROGRAMS = {
    "graphmill": OURS % "",
    "graphmill-23": OURS % "'--opset', '23'",
    "onnxsim": "import onnx, onnxsim; onnx.save(onnxsim.simplify(src)[0], dst)",
    "onnxslim": "import onnx, onnxslim; onnx.save(onnxslim.slim(src), dst)",
    "onnxscript": "import onnx_ir as ir, onnxscript.optimizer as o\n"
    "ir.save(o.optimize(ir.load(src)), dst)",
    "ort_basic": "import onnxruntime as rt; o = rt.SessionOptions(); o.intra_op_num_threads = 1\n"
    "o.graph_optimization_level = rt.GraphOptimizationLevel.ORT_ENABLE_BASIC\n"
    "o.optimized_model_filepath = dst; rt.InferenceSession(src, o, ['CPUExecutionProvider'])",
}
COLUMNS = ("nodes", "MB", "CPU s", "RSS MiB", "latency ms", "start ms")


def optimize(tool, source, result):
    """The cost of a run. This process stays small, since a child inherits its peak RSS."""
    program = f"import sys; src, dst = sys.argv[1:]\n{PROGRAMS[tool]}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen([sys.executable, "-c", program, source, result], **quiet)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        raise SystemExit(f"{tool} failed on {source}")
    return {"CPU s": usage.ru_utime + usage.ru_stime, "RSS MiB": usage.ru_maxrss / 1024}


def measure(paths, inputs, seconds):
    import numpy as np
    import onnxruntime as ort

    from graphmill.engine.model.graphs import count_operators
    from graphmill.engine.model.load import load_model

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    feeds, sessions, rows = dict(np.load(inputs)), {}, {}
    for tool, path in paths.items():
        start = time.process_time()
        sessions[tool] = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        rows[tool] = {
            "start ms": (time.process_time() - start) * 1000,
            "nodes": count_operators(load_model(path)).total(),
            "MB": sum(f.stat().st_size for f in path.parent.glob(f"{path.name}*")) / 1e6,
            "latency ms": np.inf,
        }
    deadline, rounds = time.process_time() + seconds * len(paths), 0
    while rounds < 5 or time.process_time() < deadline:
        rounds += 1
        for tool, session in sessions.items():
            start = time.process_time()
            session.run(None, feeds)
            spent_ms = (time.process_time() - start) * 1000
            rows[tool]["latency ms"] = min(rows[tool]["latency ms"], spent_ms)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--peers", nargs="*", choices=PROGRAMS, default=["ort_basic", "onnxsim"])
    parser.add_argument("--seconds", type=float, default=2, help="of runs for each result")
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    tools, table = ["graphmill", "graphmill-23", *args.peers], []
    print("| model | tool |", " | ".join(COLUMNS), "| latency to source |\n" + "|---" * 9 + "|")
    for source in [args.corpus / f"{n}.onnx" for n in args.names] or sorted(
        args.corpus.glob("*.onnx")
    ):
        with tempfile.TemporaryDirectory() as folder:
            paths = {tool: Path(folder, f"{tool}.onnx") for tool in tools}
            costs = {tool: optimize(tool, source, path) for tool, path in paths.items()}
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                inputs = source.with_suffix(".inputs.npz")
                rows = pool.submit(
                    measure, {"source": source, **paths}, inputs, args.seconds
                ).result()
        for tool, row in rows.items():
            row |= costs.get(tool, {})
            cells = [f"{row[c]:.4g}" if c in row else "" for c in COLUMNS]
            ratio = row["latency ms"] / rows["source"]["latency ms"]
            print(f"| {source.stem} | {tool} |", " | ".join(cells), f"| {ratio:.3f} |", flush=True)
        table.append(rows)
    print("\nGeometric means; cost against Graphmill's, the rest against the source.")
    for tool in tools:
        bases = {c: "graphmill" if c in ("CPU s", "RSS MiB") else "source" for c in COLUMNS}
        means = {
            c: geometric_mean(r[tool][c] / r[base][c] for r in table) for c, base in bases.items()
        }
        print(f"{tool}:", ", ".join(f"{column} {mean:.3f}" for column, mean in means.items()))


if __name__ == "__main__":
    main()
