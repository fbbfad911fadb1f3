"""How the chain's CPU time grows with the graph.

    python -m tests.benchmarks.graph_size [NODES ...]

`layers` is a deep stack with shape arithmetic, `fan` one value and one constant that every node
reads, and `region` one long run of elementwise operators between two Transposes.
"""

import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import onnx

from graphmill.engine import Settings, Verification, load_plugins
from graphmill.engine.build import optimize_file
from graphmill.engine.testing import parse_model

CONSTANTS = """float one = {1}, float two = {2}, int64[1] first = {0}, int64[2] rest = {2,2},
    int64[2] flat = {-1,4}, float[4,4] w = {1,0,0,0,0,1,0,0,0,0,1,0,0,0,0,2}"""
STEPS = {
    "layers": """s# = Shape(@) n# = Gather(s#, first) t# = Concat<axis=0>(n#, rest)
        r# = Reshape(@, t#) f# = Reshape(r#, flat) m# = MatMul(f#, w) o# = Mul(m#, one)
        i# = Identity(o#) h# = Tanh(i#) x# = Add(h#, @)""",
    "fan": "a# = Mul(x, two) c# = Sub(@, a#) d# = Mul(c#, one) x# = Max(d#, x)",
    "region": "a# = Tanh(@) x# = Add(a#, @)",
}


def model(kind, nodes):
    count = nodes // STEPS[kind].count(" = ")
    layers = [f"_layer_{index}" for index in range(count + 1)]
    steps = [
        STEPS[kind].replace("#", now).replace("@", f"x{last}") for last, now in pairwise(layers)
    ]
    edge = "Transpose" if kind == "region" else "Relu"
    body = f"x{layers[0]} = {edge}(x) {' '.join(steps)} y = {edge}(x{layers[-1]})"
    return parse_model(f"g (float[N,4] x) => (float[N,4] y) <{CONSTANTS}> {{ {body} }}")


def main():
    sizes = [int(size) for size in sys.argv[1:]] or [10_000, 100_000]
    settings, registry = Settings(strict=True, verify=Verification(enabled=False)), load_plugins()
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.onnx"), Path(folder, "out.onnx")
        for kind in STEPS:
            seconds = []
            for nodes in sizes:
                onnx.save(model(kind, nodes), source)
                start = time.process_time()
                result = optimize_file(source, output, settings, registry)
                seconds.append(time.process_time() - start)
                assert result.status == "done", result.error
                print(f"{kind}: {nodes} to {result.nodes_after} nodes in {seconds[-1]:.2f} s")
            print(f"{kind}: {seconds[-1] / seconds[0]:.1f} times the time", flush=True)


if __name__ == "__main__":
    main()
