"""Speed, size and task score under the goals latency and size, beside onnxruntime's quantizers.

    python -m tests.benchmarks.serving TASKS [NAME ...] [--tools latency size ort_dynamic ...]
        [--keep FOLDER] [--given LABEL=FOLDER ...] [--rounds 3] [--batch 32] [--runtime openvino]

TASKS/NAME holds model.onnx; samples/*.npz, which is all that a tool sees; test/*.npz, other inputs
with a `label`; timing.npz, the input that is timed; and task.json, whose `score` is `class`,
`similarity` or `perplexity`. Everything runs on one thread, with the runtime's default settings.

--keep holds each tool's result as NAME/TOOL/model.onnx, with its cost and its answers, so that a
later run only times it again. --given adds results that were made elsewhere, as NAME/model.onnx.

Each round opens new sessions, and takes the least CPU time of interleaved runs. The table gives the
median of the rounds, and their range. `products` is the share of the time in matrix products, for
a decoder on a prompt.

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
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median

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
PEERS = [tool for tool in PROGRAMS if tool not in GOALS]
COLUMNS = ("speed", "over peer", "bytes", "score", "agreement", "products", "CPU s", "RSS GB")


def optimize(tool, task, result):
    """The cost of the tool's run. This process stays small, since a child inherits its peak RSS."""
    if not (record := result.with_name("cost.json")).exists():
        result.parent.mkdir(parents=True, exist_ok=True)
        words = [PRELUDE + PROGRAMS[tool], task / "model.onnx", result, task / "samples"]
        child = subprocess.Popen(
            [sys.executable, "-c", *words], cwd=result.parent, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            result.unlink(missing_ok=True)
        cost = {"CPU s": usage.ru_utime + usage.ru_stime, "RSS GB": usage.ru_maxrss * 1024 / 1e9}
        record.write_text(json.dumps(cost))
    return json.loads(record.read_text())


def examine(run, task):
    """The score, of which more is better, and the top answers."""
    import numpy as np

    kind, values, labels, answers = score_kind(task), [], [], []
    for file in sorted(task.glob("test/*")):
        feeds = dict(np.load(file))
        labels.append(label := feeds.pop("label"))
        output = next(iter(run(feeds).values())).astype(np.float64)
        if kind == "similarity":
            a, b = (output * feeds["attention_mask"][..., None]).sum(1)
            values.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
            continue
        answers.extend(output.argmax(-1).ravel().tolist())
        if kind == "perplexity":
            logits = output[0, :-1] - output[0, :-1].max(-1, keepdims=True)
            chosen = logits[np.arange(len(logits)), label[0, 1:]]
            values.extend(chosen - np.log(np.exp(logits).sum(-1)))
    if kind == "similarity":
        ranks = [np.argsort(np.argsort(column)) for column in (values, labels)]
        return float(np.corrcoef(ranks)[0, 1]), [0]
    score = np.exp(np.mean(values)) if kind == "perplexity" else np.mean(np.equal(answers, labels))
    return float(score), answers


def score_kind(task):
    return json.loads((task / "task.json").read_text())["score"]


def examined(target, path, task, record):
    """What `examine` gives, from `record` unless the model has changed since."""
    stamp = [str(path), path.stat().st_mtime_ns, *target.runtime()]
    with suppress(FileNotFoundError):
        if (known := json.loads(record.read_text()))[0] == stamp:
            return known[1]
    found = examine(target.load(path, "serving"), task)
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps([stamp, found]))
    return found


def judge(target, task, results, kept):
    """A row for each result, with all but its speed."""
    import numpy as np

    def outcome(label, path):
        return examined(target, path, task, kept / label / f"answers-{target.name}.json")

    base, expected = outcome("source", source := task / "model.onnx")
    kind, rows = score_kind(task), {}
    allowed = max(0.01 * base, 2 / len(expected) if kind == "class" else 0) + 1e-9
    for label, path in results.items():
        try:
            score, answers = outcome(label, path)
        except Exception as error:  # a broken result is a finding
            rows[label] = {"fit": False, "error": " ".join(str(error).split())[:80]}
            continue
        agreement = float(np.mean(np.equal(answers, expected)))
        rows[label] = {
            "bytes": size_bytes(path) / size_bytes(source),
            "score": score / base,
            "agreement": agreement,
            "fit": base - score <= allowed and agreement >= (0.9 if kind == "perplexity" else 0.97),
        }
    return rows


def measure(task, results, args):
    import numpy as np

    from graphmill.engine import Settings, Target, load_plugins

    target = Target.of(Settings(target=args.runtime), load_plugins())
    rows = judge(target, task, results, args.keep / task.name)
    paths = {label: path for label, path in results.items() if "error" not in rows[label]}
    feeds = prompt = {k: v.repeat(args.batch, 0) for k, v in np.load(task / "timing.npz").items()}
    if score_kind(task) == "perplexity":
        prompt = dict(np.load(max(task.glob("samples/*"), key=size_bytes)))
    for _ in range(args.rounds):
        runs = [target.load(path, "serving") for path in (task / "model.onnx", *paths.values())]
        times = target.time_rounds([partial(run, feeds) for run in runs], budget_s=len(runs) / 2)
        del runs
        speeds = {
            label: min(times[0]) / min(own) for label, own in zip(paths, times[1:], strict=True)
        }
        best_peer = max([1.0, *(speeds[n] for n in paths if n in PEERS and rows[n]["fit"])])
        for label, speed in speeds.items():
            rows[label].setdefault("speed", []).append(speed)
            if label not in PEERS:
                rows[label].setdefault("over peer", []).append(speed / best_peer)
    for label in (label for label in paths if args.rounds and label not in PEERS):
        rows[label]["products"] = target.profile(paths[label], [prompt])[0].matrix_share
    return rows


def size_bytes(path):
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def cell(figure):
    if isinstance(figure, list):
        return f"{median(figure):.2f} ({min(figure):.2f} to {max(figure):.2f})"
    return "-" if figure is None else f"{figure:.3f}"


def summarize(label, rows):
    fit = [row for row in rows if row["fit"] and "speed" in row]
    print(f"{label}: {sum(row['fit'] for row in rows)} of {len(rows)} fit")
    if not fit:
        return
    speeds, gains = ([median(row[key]) for row in fit] for key in ("speed", "over peer"))
    sizes = [row["bytes"] for row in fit]
    print(f"  {geometric_mean(speeds):.2f} times the source's speed (least {min(speeds):.2f})")
    print(f"  {geometric_mean(gains):.2f} times the best fit peer's (least {min(gains):.2f})")
    print(f"  {geometric_mean(sizes):.2f} of the source's bytes (most {max(sizes):.2f})")


def compare(args):
    folder, done = args.folder.resolve(), {}
    names = args.names or sorted(path.parent.name for path in folder.glob("*/task.json"))
    print("| task | tool | " + " | ".join(COLUMNS) + " | |\n" + "|---" * (len(COLUMNS) + 3) + "|")
    for task in (folder / name for name in names):
        results = {tool: args.keep / task.name / tool / "model.onnx" for tool in args.tools}
        costs = {tool: optimize(tool, task, path) for tool, path in results.items()}
        for label, _, given in (text.partition("=") for text in args.given):
            results[label] = Path(given, task.name, "model.onnx").resolve()
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            rows = pool.submit(measure, task, results, args).result()
        for label, row in rows.items():
            cells = [cell((row | costs.get(label, {})).get(key)) for key in COLUMNS]
            verdict = row.get("error") or ("fit" if row["fit"] else "unfit")
            print("| " + " | ".join([task.name, label, *cells, verdict]) + " |", flush=True)
            done.setdefault(label, []).append(row)
    for label in (label for label in done if label not in PEERS):
        summarize(label, done[label])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tools", nargs="*", choices=list(PROGRAMS), default=list(PROGRAMS))
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--given", nargs="+", default=[], metavar="LABEL=FOLDER")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=1, help="rows of the timed input")
    parser.add_argument("--runtime", default="onnxruntime", help="the target to time and score in")
    args = parser.parse_args()
    os.environ |= ENVIRONMENT
    with tempfile.TemporaryDirectory() as scratch:
        args.keep = (args.keep or Path(scratch)).resolve()
        compare(args)


if __name__ == "__main__":
    main()
