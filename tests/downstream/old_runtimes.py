"""Run a model in the oldest onnxruntime that we claim, and in onnxruntime-web under Node.

`.ci/run` installs both, and names their places in the environment.
"""

import base64
import json
import os
import subprocess

import numpy as np
import pytest

# Tensors travel as JSON on the standard streams: {name: [type, shape, bytes in base64]}.
PYTHON = """
import base64, json, sys, numpy, onnxruntime
assert onnxruntime.__version__.startswith("1.20."), onnxruntime.__version__
feeds = {name: numpy.frombuffer(base64.b64decode(data), kind).reshape(shape)
    for name, (kind, shape, data) in json.load(sys.stdin).items()}
session = onnxruntime.InferenceSession(sys.argv[1])
print(json.dumps({output.name: [y.dtype.name, y.shape, base64.b64encode(y.tobytes()).decode()]
    for output, y in zip(session.get_outputs(), session.run(None, feeds))}))
"""
NODE = """
const fs = require("fs"), ort = require("onnxruntime-web");
const arrays = {float32: Float32Array, int64: BigInt64Array, bool: Uint8Array};
const mapped = (object, f) => Object.fromEntries(Object.entries(object).map(([k, v]) => [k, f(v)]));
const feeds = mapped(JSON.parse(fs.readFileSync(0)), ([kind, shape, data]) => new ort.Tensor(
    kind, new arrays[kind](new Uint8Array(Buffer.from(data, "base64")).buffer), shape));
ort.env.wasm.numThreads = 1;
ort.InferenceSession.create(fs.readFileSync(process.argv[1]))
    .then(session => session.run(feeds))
    .then(outputs => console.log(JSON.stringify(mapped(outputs, ({type, dims, data}) => [type, dims,
        Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64")]))))
    .catch(error => { console.error(String(error)); process.exit(1); });
"""


def run_in_oldest(path, feeds):
    return _run([_place("ONNXRUNTIME_OLDEST_PYTHON"), "-c", PYTHON, path], feeds)


def run_in_web(path, feeds):
    return _run(["node", "-e", NODE, path], feeds, cwd=_place("ONNXRUNTIME_WEB_PREFIX"))


def _place(variable):
    return os.environ.get(variable) or pytest.skip(f"needs {variable}")


def _run(command, feeds, cwd=None):
    given = {
        name: [x.dtype.name, x.shape, base64.b64encode(x.tobytes()).decode()]
        for name, x in feeds.items()
    }
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True, cwd=cwd)
    if done.returncode:
        raise RuntimeError(done.stderr[-500:])
    return {
        name: np.frombuffer(base64.b64decode(data), kind).reshape(shape)
        for name, (kind, shape, data) in json.loads(done.stdout).items()
    }
