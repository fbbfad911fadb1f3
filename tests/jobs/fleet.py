"""Tiny models in a source folder, a plugin that misbehaves on request, and checks of the output."""

import os
import shutil
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import yaml

from graphmill.engine.runtime.sessions import open_session

WIDTH = 32


def wait_for(condition, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def install_faulty_plugin(site, version="1.0"):
    """Make `site` a folder that, on Python's path, provides the pass `faulty`."""
    info = site / "faulty.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: faulty\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[graphmill]\nfaulty = faulty_plugin\n")
    shutil.copy(Path(__file__).with_name("faulty_plugin.py"), site)
    return site


def tiny_model(seed, layers=1):
    """Four nodes a layer, of which one is an Identity to remove. Each seed gives other answers."""
    rng, body, weights, last = np.random.default_rng(seed), [], [], "x"
    for n in range(layers):
        for name, shape in ((f"w{n}", (WIDTH, WIDTH)), (f"b{n}", (WIDTH,))):
            values = rng.normal(0, 0.2, shape).astype(np.float32)
            weights.append(onnx.numpy_helper.from_array(values, name))
        body.append(f"m{n} = MatMul({last}, w{n}) i{n} = Identity(m{n})")
        body.append(f"a{n} = Add(i{n}, b{n}) y{n} = Tanh(a{n})")
        last = f"y{n}"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g (float[N, {WIDTH}] x)'
        f" => (float[N, {WIDTH}] {last}) {{ {' '.join(body)} }}"
    )
    model.graph.initializer.extend(weights)
    return model


def answers(path):
    x = np.linspace(-1, 1, 2 * WIDTH, dtype=np.float32).reshape(2, WIDTH)
    return open_session(path).run(None, {"x": x})[0]


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


class Fleet:
    """A source, an output, and a desk where the faulty plugin logs and finds its gates."""

    def __init__(self, folder):
        self.folder = folder
        self.source, self.output, self.desk = (folder / n for n in ("source", "output", "desk"))
        self.desk.mkdir(parents=True)
        (self.desk / "seen").touch()
        self._seeds = 0

    def add(self, name, *, fault="", seed=None, layers=1, data=None, gated=False):
        """Write or replace `NAME.onnx`, with its weights in the file `data` if that is given."""
        self._seeds += 1
        model = tiny_model(self._seeds if seed is None else seed, layers)
        label = name.replace("/", "-")
        onnx.helper.set_model_props(model, {"name": label, "fault": fault, "desk": str(self.desk)})
        path = self.source / f"{name}.onnx"
        path.parent.mkdir(parents=True, exist_ok=True)
        if data:
            path.with_name(data).unlink(missing_ok=True)
        partial = path.with_name(".partial")
        onnx.save(model, partial, "protobuf", save_as_external_data=bool(data), location=data)
        partial.replace(path)
        if gated:
            (self.desk / f"{label}.gate").touch()
        return path

    def write(self, name, text="text"):
        (self.source / name).parent.mkdir(parents=True, exist_ok=True)
        (self.source / name).write_text(text)

    def open_gates(self):
        for gate in self.desk.glob("*.gate"):
            gate.unlink()

    def seen(self):
        """The name and the child's process id, for each time that a chain ran, in order."""
        lines = (self.desk / "seen").read_text().splitlines()
        return [(name, int(pid)) for name, _, pid in (line.rpartition(" ") for line in lines)]

    def times_seen(self):
        return Counter(name for name, _ in self.seen())

    def child_of(self, name):
        """Wait until the model is in the plugin, and return the id of that process."""
        return wait_for(lambda: dict(self.seen()).get(name))

    def job_file(self, **keys):
        job = {"sources": str(self.source), "output": str(self.output)}
        path = self.folder / "job.yaml"
        path.write_text(
            yaml.safe_dump({**job, "chain": ["faulty", "fold"], "load_time": 0.01, **keys})
        )
        return path

    def assert_published(self, *names):
        """Just these models are in the output, optimized, whole, and answering as their sources."""
        wanted = set()
        for name in names:
            path = self.output / f"{name}.onnx"
            np.testing.assert_allclose(
                answers(path), answers(self.source / f"{name}.onnx"), atol=1e-5
            )
            graph = onnx.load(path, load_external_data=False).graph
            assert "Identity" not in {node.op_type for node in graph.node}
            entries = [entry for tensor in graph.initializer for entry in tensor.external_data]
            data = {path.with_name(entry.value) for entry in entries if entry.key == "location"}
            wanted |= {os.path.relpath(file, self.output) for file in (path, *data)}
        ours = {f for f in files_in(self.output) if ".onnx" in f or "graphmill" in f or f in wanted}
        assert ours == wanted
