"""Speed, size and task score under the goals latency and size, beside onnxruntime's quantizers.

    python -m tests.benchmarks.serving TASKS [NAME ...] [--tools latency size ort_dynamic ...]

TASKS/NAME holds model.onnx; samples/*.npz, which is all that a tool sees; test/*.npz, other inputs
with a `label`; timing.npz, the input that is timed; and task.json, whose `score` is `class`,
`similarity` or `perplexity`. Everything runs on one thread, with onnxruntime's default settings.

A result is fit if it loses at most 1% of the source's score (two cases, where that is more), and
keeps 97% of its top answers (90% for next tokens). Only fit peers are compared with.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
PRELUDE = """
import pathlib, sys
src, dst, samples = sys.argv[1:]
def ours(goal):
    from graphmill.jobs.cli import main
    main(['optimize', src, '-o', dst, '--inputs', samples, '--goal', goal])
def ort():
    import onnxruntime.quantization as q
    try:
        q.quant_pre_process(src, dst)
    except Exception:
        q.quant_pre_process(src, dst, skip_symbolic_shape=True)
    return q
def static():
    import numpy, types
    feeds = (dict(numpy.load(file)) for file in sorted(pathlib.Path(samples).glob('*.npz')))
    reader, q = types.SimpleNamespace(get_next=lambda: next(feeds, None)), ort()
    q.quantize_static(
        dst, dst, reader, per_channel=True, reduce_range=True, activation_type=q.QuantType.QUInt8)
def blocks(bits):
    import onnx
    from onnxruntime.quantization import matmul_nbits_quantizer as n
    ort()
    config = n.DefaultWeightOnlyQuantConfig(32, True, accuracy_level=4, bits=bits)
    quantizer = n.MatMulNBitsQuantizer(onnx.load(dst), algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file(dst)
"""
GOALS = ("latency", "size")
PROGRAMS = {
    **{goal: f"ours({goal!r})" for goal in GOALS},
    "ort_dynamic": "ort().quantize_dynamic(dst, dst)",
    "ort_dynamic_7bit": "ort().quantize_dynamic(dst, dst, per_channel=True, reduce_range=True,"
    " op_types_to_quantize=['MatMul', 'Gather'])",
    "ort_static": "static()",
    "ort_blocks_8": "blocks(8)",
    "ort_blocks_4": "blocks(4)",
}
COLUMNS = ("speed", "bytes", "score", "agreement", "CPU s", "RSS GB")


def optimize(tool, task, result):
    """The cost of a run. This process stays small, since a child inherits its peak RSS."""
    result.parent.mkdir()
    words = [PRELUDE + PROGRAMS[tool], task / "model.onnx", result, task / "samples"]
    child = subprocess.Popen(
        [sys.executable, "-c", *words], cwd=result.parent, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        result.unlink(missing_ok=True)
    return {"CPU s": usage.ru_utime + usage.ru_stime, "RSS GB": usage.ru_maxrss * 1024 / 1e9}


def examine(session, tests, kind):
    """The score, of which more is better, and the top answers."""
    import numpy as np

    values, labels, answers = [], [], []
    for file in tests:
        feeds = dict(np.load(file))
        labels.append(label := feeds.pop("label"))
        output = session.run([session.get_outputs()[0].name], feeds)[0].astype(np.float64)
        if kind == "similarity":
            a, b = (output * feeds["attention_mask"][..., None]).sum(1)
            values.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
            continue
        answers.extend(output.argmax(-1).ravel())
        if kind == "perplexity":
            logits = output[0, :-1] - output[0, :-1].max(-1, keepdims=True)
            chosen = logits[np.arange(len(logits)), label[0, 1:]]
            values.extend(chosen - np.log(np.exp(logits).sum(-1)))
    if kind == "similarity":
        ranks = [np.argsort(np.argsort(column)) for column in (values, labels)]
        return np.corrcoef(ranks)[0, 1], np.zeros(1)
    score = np.exp(np.mean(values)) if kind == "perplexity" else np.mean(np.equal(answers, labels))
    return score, np.array(answers)


def measure(task, results):
    import numpy as np

    from graphmill.engine import open_session
    from graphmill.engine.runtime.timing import time_rounds

    kind, tests = json.loads((task / "task.json").read_text())["score"], sorted(task.glob("test/*"))
    source = open_session(task / "model.onnx", mode="serving")
    base, expected = examine(source, tests, kind)
    allowed = max(0.01 * base, 2 / len(tests) if kind == "class" else 0) + 1e-9
    timing, rows = dict(np.load(task / "timing.npz")), {}
    for tool, path in results.items():
        try:
            session = open_session(path, mode="serving")
            score, answers = examine(session, tests, kind)
        except Exception:  # a broken result is a finding
            rows[tool] = {"fit": False}
            continue
        before, after = time_rounds([partial(m.run, None, timing) for m in (source, session)])
        agreement = float(np.mean(answers == expected))
        rows[tool] = {
            "speed": min(before) / min(after),
            "bytes": size_bytes(path) / size_bytes(task / "model.onnx"),
            "score": float(score / base),
            "agreement": agreement,
            "fit": base - score <= allowed and agreement >= (0.9 if kind == "perplexity" else 0.97),
        }
    return rows


def size_bytes(path):
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def summarize(goal, tasks):
    fit = [rows for rows in tasks if rows[goal]["fit"]]
    print(f"{goal}: {len(fit)} of {len(tasks)} fit")
    if not fit:
        return
    speeds, sizes = ([rows[goal][key] for rows in fit] for key in ("speed", "bytes"))
    peers = [
        max(
            [1.0, *(row["speed"] for tool, row in rows.items() if row["fit"] and tool not in GOALS)]
        )
        for rows in fit
    ]
    gains = [ours / peer for ours, peer in zip(speeds, peers, strict=True)]
    print(f"  {geometric_mean(speeds):.2f} times the source's speed (least {min(speeds):.2f})")
    print(f"  {geometric_mean(gains):.2f} times the best fit peer's (least {min(gains):.2f})")
    print(f"  {geometric_mean(sizes):.2f} of the source's bytes (most {max(sizes):.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tools", nargs="+", choices=list(PROGRAMS), default=list(PROGRAMS))
    args = parser.parse_args()
    os.environ |= ENVIRONMENT
    folder, done = args.folder.resolve(), []
    names = args.names or sorted(path.parent.name for path in folder.glob("*/task.json"))
    print("| task | tool | " + " | ".join(COLUMNS) + " | |\n" + "|---" * (len(COLUMNS) + 3) + "|")
    for task in (folder / name for name in names):
        with tempfile.TemporaryDirectory() as scratch:
            results = {tool: Path(scratch, tool, "model.onnx") for tool in args.tools}
            costs = {tool: optimize(tool, task, path) for tool, path in results.items()}
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                done.append(rows := pool.submit(measure, task, results).result())
        for tool, row in rows.items():
            figures = row | costs[tool]
            cells = [f"{figures[key]:.3f}" if key in figures else "-" for key in COLUMNS]
            verdict = "fit" if row["fit"] else "unfit"
            print("| " + " | ".join([task.name, tool, *cells, verdict]) + " |", flush=True)
    for goal in (goal for goal in GOALS if goal in args.tools):
        summarize(goal, done)


if __name__ == "__main__":
    main()
