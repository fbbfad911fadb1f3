"""Time and memory to optimize, and to verify, a decoder with 6 GB of external data (Linux).

python tests/benchmarks/large_model.py SCRATCH_FOLDER
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

WIDTH, INNER, WORDS = 2048, 8192, 32000
LAYER = """
    square{n} = Mul(x{n}, x{n})
    mean{n} = ReduceMean(square{n}, last)
    spread{n} = Add(mean{n}, epsilon)
    root{n} = Sqrt(spread{n})
    h{n} = Div(x{n}, root{n})
    raw{n} = MatMul(h{n}, wq{n})
    q{n} = Mul(raw{n}, scale)
    k{n} = MatMul(h{n}, wk{n})
    v{n} = MatMul(h{n}, wv{n})
    kt{n} = Transpose <perm = [0, 2, 1]> (k{n})
    scores{n} = MatMul(q{n}, kt{n})
    p{n} = Softmax(scores{n})
    mixed{n} = MatMul(p{n}, v{n})
    upt{n} = Transpose(up{n})
    wide{n} = MatMul(mixed{n}, upt{n})
    active{n} = Relu(wide{n})
    out{n} = MatMul(active{n}, down{n})
    x{next} = Add(x{n}, out{n})"""


def build(folder, layers):
    """Every layer has a weight to scale and one to transpose, and the head is transposed too."""
    body = "".join(LAYER.format(n=n, next=n + 1) for n in range(layers))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 18]>
        g (int64[batch, seq] ids) => (float[batch, seq, {WORDS}] logits)
        <int64[1] last = {{-1}}, float epsilon = {{1e-6}}, float scale = {{0.022}}> {{
            x0 = Gather(words, ids) {body}
            headt = Transpose(head)
            logits = MatMul(x{layers}, headt) }}""")
    square = dict.fromkeys(["wq", "wk", "wv"], (WIDTH, WIDTH))
    each = square | dict.fromkeys(["up", "down"], (INNER, WIDTH))
    shapes = {f"{name}{n}": shape for n in range(layers) for name, shape in each.items()}
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(1 << 22, np.float32) / np.float32(WIDTH**0.5)
    with (folder / "weights").open("wb") as file:
        for name, shape in (shapes | dict.fromkeys(["words", "head"], (WORDS, WIDTH))).items():
            tensor = model.graph.initializer.add(
                name=name, dims=shape, data_type=1, data_location=1
            )
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            for start in rng.integers(0, noise.size - 64 * WIDTH, shape[0] // 64):
                file.write(noise[start : start + 64 * WIDTH].data)
    onnx.save(model, folder / "model.onnx")


def measure(folder, *flags):
    command = [sys.executable, "-m", "graphmill", "optimize", "model.onnx", "-o", "out/model.onnx"]
    child = subprocess.Popen([*command, "--json", *flags], cwd=folder, stdout=subprocess.PIPE)
    peaks = {"RssAnon": 0, "VmHWM": 0}
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        for key, size in re.findall(
            r"(RssAnon|VmHWM):\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()
        ):
            peaks[key] = max(peaks[key], int(size) * 1024 // 10**6)
        time.sleep(0.005)
    (result,), usage = json.load(child.stdout)["models"], ended[2]
    print(
        f"{' '.join(flags) or 'default'}: {result['bytes_before'] / 1e9:.2f} GB,"
        f" {result['nodes_before']} -> {result['nodes_after']} nodes, {result['verification']},"
        f" {usage.ru_utime:.0f} + {usage.ru_stime:.0f} CPU s (user + system),"
        f" peak {peaks['RssAnon']} MB anonymous, {peaks['VmHWM']} MB with mapped files",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="needs 20 GB free")
    parser.add_argument("--layers", type=int, default=30)
    args = parser.parse_args()
    Path(args.scratch).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        build(Path(folder), args.layers)
        measure(folder, "--no-verify")
        measure(folder)


if __name__ == "__main__":
    main()
