"""The layout plugin's figures.

python -m tests.benchmarks.sharding contest IOPDDL_FOLDER
python -m tests.benchmarks.sharding plans MODEL.onnx "mesh=x=2" "mesh=x=4 budget=27.5%"

A model needs NAME.inputs.npz and NAME.inputs2.npz beside it.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphmill.engine import Settings, Verification, load_plugins, open_session
from graphmill.engine.build import optimize_file
from graphmill.plugins.layout.executor import open_ranks, run_ranks

MB = 1e6


def contest(folder):
    from graphmill.engine import Effort
    from graphmill.plugins.layout.solvers.least_time import least_time
    from tests.plugins.layout.contest import read_contest

    for name in "GB":
        problem, limit = read_contest(folder / f"asplos-2025-iopddl-{name}.json.gz")
        start = time.process_time()
        solution = least_time(problem, limit, Effort.within(60))
        print(
            f"| {name} | {solution.cost} | {solution.gap} | {time.process_time() - start:.1f} s |"
        )


def run_chain(source, output, *chain, options=None):
    """The first pass's report, with CPU seconds."""
    layout = {"layout": options} if options else {}
    unverified = Verification(enabled=False)
    settings = Settings(chain=chain, options=layout, strict=True, verify=unverified)
    registry, spent = load_plugins(), []
    first = registry.passes[chain[0]]

    def timed(*arguments):
        start = time.process_time()
        planned = first.run(*arguments)
        spent.append(time.process_time() - start)
        return planned

    registry.passes[first.name] = replace(first, run=timed)
    result = optimize_file(source, output, settings, registry)
    assert result.status == "done", result.error
    result.passes[0].seconds = sum(spent)
    return result.passes[0]


def samples(model):
    return [dict(np.load(model.with_suffix(f".{name}.npz"))) for name in ("inputs", "inputs2")]


def plans(model, variants, scratch):
    """Error is the largest difference over the largest value, of the worst output and input."""
    session = open_session(model)
    names = [output.name for output in session.get_outputs()]
    cases = [(f, dict(zip(names, session.run(None, f), strict=True))) for f in samples(model)]
    del session
    for options in variants:
        given = dict(pair.split("=", 1) for pair in options.split())
        report = run_chain(
            scratch / "lean.onnx", scratch / "m.onnx", "layout", "reshard", options=given
        )
        ranks, error = open_ranks(scratch / "m.sharded"), 0.0
        for feeds, expected in cases:
            got = run_ranks(ranks, feeds)
            assert all(got[name].shape == want.shape for name, want in expected.items())
            error = max(error, *(abs(got[n] - v).max() / abs(v).max() for n, v in expected.items()))
        plan = ranks[0].manifest
        share = max(plan.weight_bytes) / report.details["weight_bytes"]
        print(
            f"| {model.stem} | `{options}` | {report.seconds:.1f} s | {plan.gap:.1%} | {share:.1%} "
            f"| {plan.peak_bytes / MB:.1f} | {plan.traffic_bytes / MB:.2f} | {error:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    what, path, *variants = sys.argv[1:]
    if what == "contest":
        contest(Path(path))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            run_chain(Path(path), Path(scratch) / "lean.onnx", "fold", "patterns")
            plans(Path(path), variants, Path(scratch))
