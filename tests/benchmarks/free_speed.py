"""What `--goal latency --max-loss 0` gains, with no samples.

    python -m tests.benchmarks.free_speed CORPUS NAME ...

CORPUS holds NAME.onnx and NAME.inputs.npz, on which the source and the result are timed in turns.
Each of three rounds opens new sessions, and takes the least CPU time.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from graphmill.engine import Settings, Target, optimize, read_arrays


def speed(source, result, feeds):
    target = Target()
    runs = [partial(target.load(path, "serving"), feeds) for path in (source, result)]
    before, after = target.time_rounds(runs, budget_s=1.5, fewest_rounds=4)
    return min(before) / min(after)


def main(corpus, *names):
    medians = []
    for source in (Path(corpus, f"{name}.onnx") for name in names):
        with tempfile.TemporaryDirectory() as folder:
            output, feeds = (
                Path(folder, source.name),
                read_arrays(source.with_suffix(".inputs.npz")),
            )
            result = optimize(source, Settings(goal="latency", max_loss=0), output=output).result
            speeds = sorted(speed(source, output, feeds) for _ in range(3))
        medians.append(median(speeds))
        figure = f"{medians[-1]:.2f} ({speeds[0]:.2f} to {speeds[-1]:.2f})"
        print(source.stem, result.published, result.verification, figure, flush=True)
    print(f"geometric mean {geometric_mean(medians):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
