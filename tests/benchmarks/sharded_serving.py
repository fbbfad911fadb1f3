"""Two ranks beside one session: time, predicted time and memory, at batch 1 and 128 tokens.

python -m tests.benchmarks.sharded_serving MODEL.onnx... [--limit 900MB] [--keep FOLDER]

It measures the ranks, plans each model for them within 60% of its weights, and runs the plans.
A model needs NAME.inputs.npz beside it. It starts Ray, and wants two idle cores.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from graphmill.engine import Target, parse_size
from graphmill.engine.model.load import load_model
from graphmill.jobs.executors.ray.session import ray_session
from graphmill.jobs.executors.ray.workers import start_workers
from graphmill.plugins.layout import serve_sharded
from graphmill.plugins.layout.manifest import Manifest, MoveStep
from graphmill.plugins.layout.serving.measure import measure_devices, time_plan
from tests.benchmarks.sharding import MB, run_chain

TOKENS = 128


def workload(model):
    """The model's sample at batch 1, with 128 tokens and an empty cache; and its named sizes."""
    sample, feeds, dims = np.load(model.with_suffix(".inputs.npz")), {}, {}
    for value in (value for value in load_model(model).graph.inputs if value.name in sample):
        array = sample[value.name][:1]
        if array.ndim == 2:
            array = np.resize(array, (1, TOKENS))
        elif array.ndim == 4 and value.name.startswith("past"):
            array = array[:, :, :0]
        feeds[value.name] = array
        named = zip(value.shape, array.shape, strict=True)
        dims |= {dim.value: size for dim, size in named if not isinstance(dim, int) and dim.value}
    return feeds, dims


def limit_memory(limit_bytes):
    if limit_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))


def memory_mb(_=None):
    """This process's peak resident memory, with shared pages, and its present private memory."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return tuple(round(int(status[key].split()[0]) * 1024 / MB) for key in ("VmHWM", "RssAnon"))


class Ranks:
    """Starts workers as the commands do, but under a memory limit or on cores of their own."""

    def __init__(self, limit_bytes=None, pin=False):
        self.limit_bytes, self.pin = limit_bytes, pin

    @contextmanager
    def __call__(self, kind, count, **options):
        class Probed(kind):
            def call(self, function, *arguments):
                return function(*arguments)

        with start_workers(Probed, count, **options) as self.workers:
            for rank in range(count):
                self.call(rank, limit_memory, self.limit_bytes)
                if self.pin:
                    self.call(rank, pin_threads, rank)
            yield self.workers

    def call(self, rank, function, *arguments):
        return self.workers.submit(rank, "call", function, *arguments).result()


def pin_threads(core):
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


def one_session(path, feeds, limit_bytes):
    limit_memory(limit_bytes)
    try:
        session = Target().open(path, "serving")
        session.run(None, feeds)
    except Exception as error:
        return f"fails: {' '.join(str(error).split())[-60:]}"
    return memory_mb()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def make_plan(model, whole, dims, figures):
    run_chain(model, lean := whole.with_suffix(".lean.onnx"), "fold", "patterns")
    options = {"mesh": "x=2", "budget": "60%", "dims": dims, **dict(figures)}
    run_chain(lean, whole, "layout", "reshard", options=options)


def serve(whole, feeds, ranks):
    folder = whole.with_suffix(".sharded")
    plan, weights = Manifest.read(folder), load_model(whole).graph.initializers.values()
    share = max(plan.weight_bytes) / sum(value.const_value.nbytes for value in weights)
    moves = sum(isinstance(step, MoveStep) for step in plan.steps)
    print(f"\n{whole.stem}: the fuller rank has {share:.1%} of the weights; {moves} transfers")
    with serve_sharded(ranks, folder) as sharded:
        got, want = sharded.run(feeds), Target().open(whole, "serving").run(None, feeds)
        pairs = zip(got.values(), want, strict=True)
        print(f"largest error {max(abs(a - b).max() / abs(b).max() for a, b in pairs):.0e}")
        print(time_plan(sharded, folder, feeds, threads=1))
        print("ranks, peak and private MB:", *(ranks.call(rank, memory_mb) for rank in (0, 1)))
    print("one session, likewise:", in_new_process(one_session, whole, feeds, None), flush=True)


def serve_within(whole, feeds, limit_bytes):
    with serve_sharded(Ranks(limit_bytes), whole.with_suffix(".sharded")) as sharded:
        outputs = sharded.run(feeds)
    print(f"within {limit_bytes / MB:.0f} MB of data, two ranks give {len(outputs)} outputs")
    print("and one session", in_new_process(one_session, whole, feeds, limit_bytes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--limit", type=parse_size, help="also run the last model within this")
    parser.add_argument("--keep", type=Path, help="keep the plans here, and reuse them")
    parser.add_argument("--pin", action="store_true", help="give each rank a core of its own")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ray_session(cpus=2):
        print(figures := measure_devices(Ranks(pin=given.pin), 2), flush=True)
        for model in given.models:
            whole, (feeds, dims) = (given.keep or Path(scratch)) / model.name, workload(model)
            if not whole.exists():
                make_plan(model, whole, dims, figures)
            serve(whole, feeds, Ranks(pin=given.pin))
        if given.limit:
            serve_within(whole, feeds, given.limit)


if __name__ == "__main__":
    main()
