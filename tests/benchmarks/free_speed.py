"""What `--goal latency --max-loss 0` gains, with no samples.

    python -m tests.benchmarks.free_speed CORPUS NAME ...

CORPUS holds NAME.onnx and NAME.inputs.npz, on which the source and the result are timed in turns.
Inputs of text are also timed in a batch 32 times as large. Each of three rounds opens new
sessions, and takes the least CPU time.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from graphmill.engine import Settings, Target, optimize, read_arrays


def speed(source, result, feeds):
    target = Target()
    runs = [partial(target.load(path, "serving"), feeds) for path in (source, result)]
    before, after = target.time_rounds(runs, budget_s=1.5, fewest_rounds=4)
    return min(before) / min(after)


def figure(source, result, feeds):
    low, middle, high = sorted(speed(source, result, feeds) for _ in range(3))
    return middle, f"{middle:.2f} ({low:.2f} to {high:.2f})"


def main(corpus, *names):
    medians = []
    for source in (Path(corpus, f"{name}.onnx") for name in names):
        with tempfile.TemporaryDirectory() as folder:
            output, feeds = (
                Path(folder, source.name),
                read_arrays(source.with_suffix(".inputs.npz")),
            )
            result = optimize(source, Settings(goal="latency", max_loss=0), output=output).result
            median, text = figure(source, output, feeds)
            if "input_ids" in feeds:
                batch = {name: np.repeat(array, 32, 0) for name, array in feeds.items()}
                text += f", and in the large batch {figure(source, output, batch)[1]}"
        medians.append(median)
        print(source.stem, result.published, result.verification, text, flush=True)
    print(f"geometric mean {geometric_mean(medians):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
