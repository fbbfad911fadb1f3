"""How many planted faults verification catches, with no inputs given and all values renamed.

    python -m tests.benchmarks.planted_faults FOLDER [NAME ...] --faults 15 [--blame-every 10]

FOLDER holds NAME.onnx, NAME.inputs.npz and NAME.inputs2.npz. Those inputs only decide whether a
fault that was not caught is harmless: it is missed if it moves an output by over 1e-4 of its
largest value (1e-2 in float16), or stops the model running, at onnxruntime's default level.
The first is also tried with each axis of each input at 1, where the source accepts that.
"""

import argparse
import os
import tempfile
from collections import Counter
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np

from graphmill.engine import Settings, load_plugins, open_session
from graphmill.engine.build import optimize_file
from graphmill.engine.model.load import load_model
from graphmill.engine.model.save import write_model
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.verify.blame import report_of
from graphmill.engine.verify.check import Verifier
from tests.engine.verify import planting

REGISTRY = load_plugins({"planting": planting})


def accepted(session, samples):
    """The samples, and those in which one axis of one input broadcasts, if the model runs."""
    first = samples[0]
    axes = [(name, axis) for name in first for axis in range(first[name].ndim) if len(first) > 1]
    broadcast = [first | {name: first[name].take([0], axis)} for name, axis in axes]
    for sample in (*samples, *broadcast):
        try:
            session.run(None, sample)
        except Exception:
            continue
        yield sample


def changes_an_output(source, clean, faulty, samples):
    valid = list(accepted(open_session(source, mode="optimized"), samples))
    before = open_session(clean, mode="optimized")
    try:
        after = open_session(faulty, mode="optimized")
        for sample in valid:
            expected = before.run(None, sample)
            for want, got in zip(expected, after.run(None, sample), strict=True):
                limit = (1e-2 if want.dtype == np.float16 else 1e-4) * float(np.abs(want).max())
                if want.shape != got.shape or not np.abs(want - got.astype("f")).max() <= limit:
                    return True
    except Exception:
        return True
    return False


def frozen_sizes(model, sample):
    """Those of a real input, and those of verification's own first sample: the worst case."""
    pairs = (zip(v.shape, sample[v.name].shape, strict=True) for v in model.graph.inputs)
    real = {dim.value: size for pair in pairs for dim, size in pair if not isinstance(dim, int)}
    own = dict(zip(real, [2, 9], strict=True)) if len(real) == 2 else dict.fromkeys(real, 2)
    return [real, own if len(real) <= 2 else real]


def planted(clean, faulty, samples, first_seed):
    """Write one faulty model after another, each kind in turn. Yields its options and place."""
    ids = [array.ravel().tolist() for array in samples[1].values() if array.dtype.kind == "i"]
    rows = sorted({*range(30), *(row for array in ids for row in array)})
    sizes, kinds = frozen_sizes(load_model(clean), samples[0]), list(planting.KINDS)
    for seed in count(first_seed):
        kinds.append(kind := kinds.pop(0))
        plant = {"kind": kind, "seed": seed, "dims": sizes[seed % 2], "rows": rows, "renames": True}
        alone = Settings(chain=("plant",), options={"plant": plant}, strict=True)
        outcome = run_chain(lambda: load_model(clean), alone, REGISTRY)
        if outcome.reports[0].rewrites:
            write_model(outcome.context.model, faulty)
            yield plant, outcome.reports[0].details["node"]
        else:
            kinds.remove(kind)  # the model has no place for it


def is_blamed(source, output, plant):
    chain, options = ("fold", "patterns", "plant"), {"plant": plant}
    settings = Settings(chain=chain, options=options, strict=True)
    result = optimize_file(source, output, settings, REGISTRY)
    return [blame.pass_name for blame in result.blamed] == ["plant"]


def measure(source, args, folder, cleanup):
    """Plant faults until `args.faults` of them have been caught or missed."""
    tally, clean, faulty = Counter(), folder / "clean.onnx", folder / "faulty.onnx"
    result = optimize_file(source, clean, Settings(strict=True), REGISTRY)
    tally["clean verified" if result.verification == "verified" else "FALSE ALARM"] += 1
    samples = [dict(np.load(source.with_suffix(f".{n}.npz"))) for n in ("inputs", "inputs2")]
    verifier = Verifier(source, Settings(), cleanup)
    for plant, place in planted(clean, faulty, samples, args.seed):
        report = report_of(lambda: verifier.check_file(faulty))
        outcome = "caught"
        if report.verdict != "failed":
            outcome = "MISSED" if changes_an_output(source, clean, faulty, samples) else "harmless"
        tally[outcome] += 1
        if outcome == "caught" and tally["caught"] % args.blame_every == 0:
            tally["blamed" if is_blamed(source, faulty, plant) else "MISBLAMED"] += 1
        why = report.reason or report.verdict
        print(f"  {plant['seed']} {plant['kind']} at {place}: {outcome}: {why:.160}", flush=True)
        if tally["caught"] + tally["MISSED"] == args.faults:
            break
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--faults", type=int, default=15, help="for each model")
    parser.add_argument("--blame-every", type=int, default=10, help="also run blame this often")
    parser.add_argument("--seed", type=int, default=0)
    args, total = parser.parse_args(), Counter()
    sources = [args.folder / f"{n}.onnx" for n in args.names] or sorted(args.folder.glob("*.onnx"))
    for source in sources:
        start = sum(os.times()[:4])
        with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
            total += (tally := measure(source, args, Path(folder), cleanup))
        print(f"{source.stem}: {dict(tally)}, {sum(os.times()[:4]) - start:.0f} CPU s", flush=True)
    print(dict(total))


if __name__ == "__main__":
    main()
