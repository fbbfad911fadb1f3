"""The CPU time of verifying each optimized model, which another installation can repeat.

    python tests/benchmarks/verification_cost.py CORPUS RESULTS [NAME ...]

A result that RESULTS lacks is made first, so both installations can verify the same files.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import onnxruntime  # noqa: F401  (its import is not part of the cost)

from graphmill.engine import Settings, Verification, optimize

HOME = "gates.equivalence" if find_spec("graphmill.engine.gates") else "verify"  # as in 0.1.0
verify_files = import_module(f"graphmill.engine.{HOME}").verify_files


def cpu_s():
    return sum(os.times()[:4])  # with that of child processes


def main(corpus, results, *names):
    total_s = 0
    for source in [Path(corpus, f"{n}.onnx") for n in names] or sorted(Path(corpus).glob("*.onnx")):
        if not (result := Path(results, source.name)).exists():
            optimize(source, Settings(verify=Verification(enabled=False)), output=result)
        start_s = cpu_s()
        report = verify_files(source, result)
        total_s += (spent_s := cpu_s() - start_s)
        print(f"{source.stem:24} {spent_s:5.1f} s  {report.verdict} {report.coverage}", flush=True)
    print(f"{'in all':24} {total_s:5.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
