"""How many planted faults verification catches, with no inputs given, and blames rightly.

    python -m tests.benchmarks.planted_faults FOLDER [NAME ...] --faults 15

FOLDER holds NAME.onnx, NAME.inputs.npz and NAME.inputs2.npz. Those inputs only decide whether a
fault counts: it must move an output by over 1e-4 of its largest value, or stop the model running.
"""

import argparse
import tempfile
import time
from collections import Counter
from itertools import count, cycle
from pathlib import Path

import numpy as np

from graphmill.engine import Settings, load_plugins, open_session
from graphmill.engine.build import optimize_file
from graphmill.engine.model.load import load_model
from graphmill.engine.model.publish import save_model
from graphmill.engine.passes.chain import run_chain
from tests.engine.gates.equivalence import planting

REGISTRY = load_plugins({"planting": planting})


def outputs(path, samples):
    session = open_session(path)
    return (session.run(None, sample) for sample in samples)


def changes_an_output(path, samples, expected):
    try:
        for wants, gots in zip(expected, outputs(path, samples), strict=True):
            for want, got in zip(wants, gots, strict=True):
                limit = 1e-4 * float(np.abs(want).max())
                if want.shape != got.shape or not np.abs(want - got.astype("f")).max() <= limit:
                    return True
    except Exception:
        return True
    return False


def frozen_sizes(model, sample):
    """Those of a real input, or else those of verification's own first sample: the worst case."""
    pairs = (zip(v.shape, sample[v.name].shape, strict=True) for v in model.graph.inputs)
    real = {dim.value: size for pair in pairs for dim, size in pair if not isinstance(dim, int)}
    own = dict(zip(real, [2, 9], strict=True)) if len(real) == 2 else dict.fromkeys(real, 2)
    return [real, own if len(real) <= 2 else real]


def measure(source, faults, first_seed, folder):
    tally, clean, faulty = Counter(), folder / "clean.onnx", folder / "faulty.onnx"
    result = optimize_file(source, clean, Settings(strict=True), REGISTRY)
    tally["clean verified" if result.verification == "verified" else "FALSE ALARM"] += 1
    samples = [dict(np.load(source.with_suffix(f".{n}.npz"))) for n in ("inputs", "inputs2")]
    expected = list(outputs(clean, samples))
    ids = [array.ravel().tolist() for array in samples[1].values() if array.dtype.kind == "i"]
    rows = sorted({*range(30), *(row for array in ids for row in array)})
    sizes, kinds = frozen_sizes(load_model(clean), samples[0]), list(planting.KINDS)
    for seed, kind in zip(count(first_seed), cycle(planting.KINDS)):
        if tally["planted"] == faults or not kinds:
            return tally
        plant = {"plant": {"kind": kind, "seed": seed, "dims": sizes[seed % 2], "rows": rows}}
        alone = Settings(chain=("plant",), options=plant, strict=True)
        outcome = kind in kinds and run_chain(lambda: load_model(clean), alone, REGISTRY)
        if not outcome or not outcome.reports[0].rewrites:
            kinds = [other for other in kinds if other != kind]
            continue
        save_model(outcome.context.model, faulty)
        matters = changes_an_output(faulty, samples, expected)
        settings = Settings(chain=("fold", "patterns", "plant"), options=plant, strict=True)
        result = optimize_file(source, faulty, settings, REGISTRY)
        blamed = [blame.pass_name for blame in result.blamed] == ["plant"]
        verdict = "blamed" if blamed else "MISBLAMED" if result.status == "failed" else "passed"
        verdict = "MISSED" if matters and verdict == "passed" else verdict
        tally.update(["planted", f"{'changes' if matters else 'keeps'} outputs, {verdict}"])
        place, why = result.passes[-1].details.get("node"), result.error or result.verification
        print(f"  {seed} {kind} at {place}: matters={matters} {verdict}: {why:.160}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--faults", type=int, default=15, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    args, total = parser.parse_args(), Counter()
    sources = [args.folder / f"{n}.onnx" for n in args.names] or sorted(args.folder.glob("*.onnx"))
    for source in sources:
        start = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            total += (tally := measure(source, args.faults, args.seed, Path(folder)))
        print(f"{source.stem}: {dict(tally)}, {time.process_time() - start:.0f} CPU s", flush=True)
    print(dict(total))


if __name__ == "__main__":
    main()
