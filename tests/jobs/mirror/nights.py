"""A lossy model whose samples come and go."""

import shutil

import numpy as np
import onnx

from graphmill.jobs.state.queue import Queue
from tests.jobs.fleet import WIDTH

MODEL = "m/model"


class Nights:
    """A model that the pass `coarse` makes lossy, by saturating its inputs at 8."""

    def __init__(self, site):
        self.site, self.samples = site, site.source / "m/samples"
        self.model = site.fleet.output / f"{MODEL}.onnx"

    def deploy(self, seed, name=MODEL):
        path = self.site.add(name, seed=seed)
        model = onnx.load(path)
        model.graph.node[-1].op_type = "Neg"
        model.graph.node.insert(0, onnx.helper.make_node("Gather", ["rows", "at"], ["row"]))
        model.graph.node[-1].input[0] = "shifted"
        model.graph.node.insert(4, onnx.helper.make_node("Add", ["a0", "row"], ["shifted"]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0, 1]), "rows"))
        model.graph.input.append(onnx.helper.make_tensor_value_info("at", 7, [1]))
        onnx.save(model, path)

    def record(self, day, count=64, scale=1.0, at=1):
        (folder := self.samples / f"day-{day}").mkdir(parents=True)
        for n in range(count):
            x = scale * np.random.default_rng([day, n]).normal(size=(2, WIDTH))
            np.savez(folder / f"{n}.npz", x=x.astype(np.float32), at=[at])

    def expire(self):
        shutil.rmtree(self.samples)

    def run(self, **keys):
        keys = {"chain": ["faulty", "fold", "coarse"], "verify": True, "history": 2, **keys}
        outcome = self.site.run(**keys)[MODEL]
        (self.result,) = self.site.last.models
        return outcome

    @property
    def is_lossy(self):
        return "Clip" in {node.op_type for node in onnx.load(self.model).graph.node}

    @property
    def builds(self):
        return len(self.site.fleet.seen())

    def pretend_release_made_it(self):
        """Release 0.2 had another cache key, and noted no settings with a version."""
        queue = Queue(self.site.state.location)
        record = queue.get(f"{MODEL}.onnx")
        holdings = record.holdings.replace(
            current=record.holdings.current.replace(recipe="", settings="")
        )
        queue.advance(record, holdings=holdings, commit=record.commit.replace(recipe="0.2.0"))
