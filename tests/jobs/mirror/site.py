"""Running a job and looking at its output, wherever that is."""

import json
import tempfile
from functools import cache
from pathlib import Path

import onnx
from click.testing import CliRunner

from graphmill.jobs import load_job, run
from graphmill.jobs.cli import main
from graphmill.jobs.state.runs import Observer
from graphmill.jobs.stores import open_store
from tests.jobs.fleet import tiny_model


@cache
def _seeds():
    first_weights = (tiny_model(seed).graph.initializer for seed in range(200))
    return {(w.raw_data, b.raw_data): seed for seed, (w, b) in enumerate(first_weights)}


def seed_of(path):
    """Which `tiny_model` a file is. Its bias is in the graph, so foreign weights raise KeyError."""
    tensors = {tensor.name: tensor.raw_data for tensor in onnx.load(path).graph.initializer}
    return _seeds()[tensors["w0"], tensors["b0"]]


class Site:
    def __init__(self, fleet, output):
        self.fleet, self.output = fleet, output
        self.add, self.write, self.source = fleet.add, fleet.write, fleet.source
        self.store, self.state = open_store(output), open_store(f"{output}.graphmill")

    def job(self, file="job.yaml", **keys):
        path = self.fleet.job_file(**{"output": self.output, "verify": False, **keys})
        return path.rename(path.with_name(file))

    def run(self, *patterns, prune=False, force=False, adopt=False, meanwhile=None, **keys):
        """Each model's cause of failure or its status, by its name without `.onnx`.

        `meanwhile` is called when the run has made its plan.
        """
        observer = Observer()
        observer.planned = lambda *_: meanwhile and meanwhile()
        flags = {"patterns": patterns, "prune": prune, "force": force, "adopt": adopt}
        self.last = run(load_job(self.job(**keys)), observers=[observer], **flags)
        return {m.name.removesuffix(".onnx"): m.cause or m.status for m in self.last.models}

    def cli(self, command, *arguments, status=0, target=None):
        words = [command, target or self.fleet.folder / "job.yaml", *arguments]
        result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout)["models"] if "--json" in arguments else result.output

    def files(self):
        return set(self.store.list())

    def contents(self):
        return {name: self.store.read(name) for name in self.files()}

    def text(self, name):
        return self.store.read(name).decode()

    def put(self, name, text):
        """Write to the output as someone else would."""
        (file := self.fleet.folder / "theirs").write_text(text)
        self.store.put(name, file)

    def seed(self, name):
        with tempfile.TemporaryDirectory() as folder:
            paths = {file: self.store.fetch(file, Path(folder)) for file in self.files()}
            return seed_of(paths[f"{name}.onnx"])

    def lose_state(self):
        for name in self.state.list():
            self.state.delete(name)
