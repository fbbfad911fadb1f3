"""How the CPU time grows with a graph's functions, a Concat's operands and a graph's outputs.

    python -m tests.benchmarks.graph_width [--counts 800 8000] [--verify] [KIND ...]

It ends by giving the command line a file whose functions expand to 16 million nodes, with the
address space capped at 1 GB.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import onnx

from graphmill.engine import Settings, Verification, load_plugins
from graphmill.engine.build import optimize_file
from graphmill.engine.testing import parse_model

IMPORTS = 'opset_import: ["" : 18, "{domain}" : 1]'
CAP_BYTES = 10**9


def with_functions(body, functions, domain):
    imports = IMPORTS.format(domain=domain)
    texts = (f'<domain: "{domain}", {imports}> {text}' for text in functions)
    return parse_model(
        f"<ir_version: 10, {imports}> g (float[N] x) => (float[N] y) {{ {body} }} {' '.join(texts)}"
    )


def functions(domain, count):
    """A chain of calls, each of a function of its own. Those of `pkg.*` are inlined."""
    calls = " ".join(f"t{i + 1} = {domain}.F{i}(t{i})" for i in range(count))
    bodies = (f"F{i} (a) => (c) {{ b = Identity(a) c = Tanh(b) }}" for i in range(count))
    return with_functions(f"t0 = Neg(x) {calls} y = Neg(t{count})", bodies, domain)


def doubling(levels, last="Neg"):
    """Functions that each call the next twice."""
    callees = [*(f"own.F{i + 1}" for i in range(levels - 1)), last]
    bodies = (f"F{i} (a) => (c) {{ b = {f}(a) c = {f}(b) }}" for i, f in enumerate(callees))
    return with_functions("y = own.F0(x)", bodies, "own")


def branches(step, count):
    scales = ", ".join(f"float k{i} = {{{i + 2}}}" for i in range(count))
    nodes = " ".join(f"m# = Mul(x, k#) {step}".replace("#", str(i)) for i in range(count))
    return f"<{scales}>", nodes, [f"t{i}" for i in range(count)]


def operands(step, count):
    """One Concat, each of whose operands is rewritten."""
    constants, nodes, names = branches(step, count)
    joined = f"c = Concat<axis=0>({', '.join(names)}) y = Transpose(c)"
    return parse_model(f"g (float[N,N] x) => (float[?,?] y) {constants} {{ {nodes} {joined} }}")


def pieces(count):
    """A Concat that Slices take apart again, every other operand."""
    constants, nodes, names = branches("t# = Tanh(m#)", count)
    cuts = " ".join(
        f"""a{i} = Constant<value_ints=[{i}]>() z{i} = Constant<value_ints=[{i + 1}]>()
        p{i} = Slice(c, a{i}, z{i})"""
        for i in range(0, count, 2)
    )
    total = f"y = Sum({', '.join(f'p{i}' for i in range(0, count, 2))})"
    body = f"{nodes} c = Concat<axis=0>({', '.join(names)}) {cuts} {total}"
    return parse_model(f"g (float[1,N] x) => (float[1,N] y) {constants} {{ {body} }}")


def outputs(count):
    constants, nodes, names = branches("t# = Identity(m#)", count)
    declared = ", ".join(f"float[N] {name}" for name in names)
    return parse_model(f"g (float[N] x) => ({declared}) {constants} {{ {nodes} }}")


KINDS = {
    "functions": partial(functions, "own"),
    "inlined-functions": partial(functions, "pkg.torch"),
    "operands": partial(operands, "t# = Identity(m#)"),
    "nested-operands": partial(operands, "t# = Concat<axis=0>(m#, x)"),
    "transposed-operands": partial(operands, "t# = Transpose(m#)"),
    "sliced-operands": pieces,
    "outputs": outputs,
}


def refuse_doubling(source):
    onnx.save(doubling(24), source)
    command = [sys.executable, "-m", "graphmill", "optimize", source, "-o", f"{source}.out"]
    cap = partial(resource.setrlimit, resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    before, start = sum(os.times()[2:4]), time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, check=False)
    seconds = f"{time.perf_counter() - start:.1f} s ({sum(os.times()[2:4]) - before:.1f} CPU s)"
    print(f"doubling: exit {done.returncode} in {seconds}: {(done.stderr or done.stdout).strip()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, metavar="KIND")
    parser.add_argument("--counts", type=int, nargs=2, default=[800, 8000])
    parser.add_argument("--verify", action="store_true")
    args, registry = parser.parse_args(), load_plugins()
    settings = Settings(strict=True, verify=Verification(enabled=args.verify))
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.onnx"), Path(folder, "out.onnx")
        for kind in args.kinds:
            seconds = []
            for count in (10, *args.counts):  # the first run only warms up
                onnx.save(KINDS[kind](count), source)
                start = time.process_time()
                result = optimize_file(source, output, settings, registry)
                seconds.append(time.process_time() - start)
                assert result.status == "done", result.error
            _, few, many = seconds
            print(f"{kind}: {few:.2f} s, {many:.2f} s, {many / few:.1f} times", flush=True)
        refuse_doubling(source)


if __name__ == "__main__":
    main()
