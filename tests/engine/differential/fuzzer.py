"""Optimize random graphs without verification, and compare the results in onnxruntime.

    python -m tests.engine.differential.fuzzer --graphs 50000 [--seed 0] [--verify]

The comparison here shares no code with Graphmill's verification. With --verify, that must raise
no alarm on the results either.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from graphmill.engine import Settings, Verification, load_plugins, open_session
from graphmill.engine.build import optimize_file
from tests.engine.differential.generator import generate

# Shape inference promises exact results with any one dimension at 0, but not with two.
SIZES = [{"N": 5, "M": 3}, {"N": 1, "M": 4}, {"N": 2, "M": 1}, {"N": 0, "M": 2}, {"N": 3, "M": 0}]
NO_EMPTY_TENSORS = {"fuse-attention"}
"""Rules that make an operator whose kernel refuses them, which the rules' page states."""
BATCH = 100
MODES = ("literal", "optimized")
"""Results are run with onnxruntime's own optimizations off and on."""
SPECIALS = [np.nan, np.inf, -np.inf, -0.0]
EXCUSES = {
    "invalid": 0.06,
    "constant outputs": 0.15,
    "unverified": 0.01,
    "ill-conditioned outputs": 0.02,
    "sources that crash onnxruntime": 0.01,
}
"""Why a graph may go unjudged, and how often at most, as a share of the graphs."""
TOLERANCE = {2: 2e-2, 4: 2e-4, 8: 1e-5}


def feeds_for(model, sketch, index, rng):
    """Continuous values first; then quarters, which tie and are often zero; then NaN and kin."""
    declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    feeds = {}
    for value in (value for value in sketch.inputs if value.name in declared):
        shape = [SIZES[index].get(dim, dim) for dim in value.shape]
        for axis, dim in enumerate(declared[value.name]):
            shape[axis] = 1 if index == 1 and not dim.WhichOneof("value") else shape[axis]
        data = rng.uniform(-4, 4, shape) if index == 0 else rng.integers(-8, 9, shape) / 4
        if value.is_float and index == 2:
            specials = SPECIALS if sketch.takes_nan else [0, -0.0]
            data = np.where(rng.random(shape) < 0.3, rng.choice(specials, shape), data)
        kind = value.dtype.kind
        data = data > 0 if kind == "b" else np.abs(data) if kind == "u" else data
        feeds[value.name] = np.asarray(data).astype(value.dtype)
    return feeds


def error_of(want, got, tolerance):
    """The largest error in units of what is allowed."""
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return np.inf
    if want.tobytes() == got.tobytes():
        return 0
    if want.dtype.kind != "f":
        return np.inf
    with np.errstate(all="ignore"):
        a, b = want.astype(float), got.astype(float)
        scale = np.abs(a) + np.abs(a[np.abs(a) < 1e3]).max(initial=1) / 4
        errors = np.nan_to_num(np.abs(a - b) / scale / tolerance, nan=1e9, posinf=1e9)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, errors).max()


def is_ill_conditioned(session, feeds, index, want, error, tolerance, rng):
    """Whether the source moves as far when its float inputs are off by a few roundings."""
    for _ in range(4):
        nudged = {
            name: np.asarray(x * (1 + rng.uniform(-4, 4, x.shape) * np.finfo(x.dtype).eps), x.dtype)
            for name, x in feeds.items()
            if x.dtype.kind == "f"
        }
        if (
            error < np.inf
            and 4 * error_of(want, session.run(None, feeds | nudged)[index], tolerance) >= error
        ):
            return True
    return False


class Fuzzer:
    def __init__(self, folder, registry=None, verify=False):
        self.source, self.result = Path(folder, "source.onnx"), Path(folder, "result.onnx")
        self.registry, self.verify = registry or load_plugins(), Verification(enabled=verify)
        self.tally, self.fired, self.last_fired = Counter(), Counter(), {}

    def check(self, seed):
        """What is wrong with the result for this seed, as a minimal example; or None."""
        sketch, model = generate(seed)
        if not (problem := self.problem(sketch, model, seed)):
            self.fired.update(self.last_fired)
            return None
        tally = self.tally.copy()
        for smaller in shrunk(model):
            if found := self.problem(sketch, smaller, seed):
                model, problem = smaller, found
                break
        self.tally = tally
        text = onnx.printer.to_text(model)
        return f"seed {seed}, --math {sketch.math}, {problem}\n{text}"

    def problem(self, sketch, model, seed):
        rng, data, self.last_fired = np.random.default_rng(seed), model.SerializeToString(), {}
        settings = settings_for(sketch, model, seed).model_copy(update={"verify": self.verify})
        if not (cases := list(runs(model, data, sketch, rng, settings))):
            self.tally["invalid"] += 1
            return None
        self.tally["graphs"] += 1
        save(model, self.source, external=seed % 4 == 1)
        result = optimize_file(self.source, self.result, settings, self.registry)
        self.last_fired = {rule: n for done in result.passes for rule, n in done.rewrites.items()}
        context = (
            f"{settings.model_dump(exclude_defaults=True)}, after {', '.join(self.last_fired)}"
        )
        if result.status != "done" and result.cause != "unverified":
            return f"{context}: {result.error}"
        if self.verify.enabled:
            is_constant = "outputs are constant" in f"{result.error} {result.verification_reason}"
            self.tally["constant outputs" if is_constant else result.verification] += 1
        if result.cause == "unverified":  # as it must be, if a request's result proves nothing
            return None
        sizes = {}
        try:
            onnx.checker.check_model(self.result)
            sessions = {
                mode: open_session(self.result, mode=mode) for mode in {c[0] for c in cases}
            }
            for mode, source, feeds, expected in cases:
                sizes = {name: array.shape for name, array in feeds.items()}
                if NO_EMPTY_TENSORS.intersection(self.last_fired) and 0 in sum(sizes.values(), ()):
                    continue
                self.tally["runs"] += 1
                got = sessions[mode].run(None, feeds)
                if found := self.difference(source, feeds, expected, got, sketch, rng):
                    return f"{context}: {found} at {sizes}, {mode}"
        except Exception as error:
            return f"{context}: {str(error)[-300:]} at {sizes}"
        return None

    def difference(self, source, feeds, expected, outputs, sketch, rng):
        tolerance = TOLERANCE[sketch.float_bytes]
        for index, (want, got) in enumerate(zip(expected, outputs, strict=True)):
            if (error := error_of(want, got, tolerance)) <= 1:
                continue
            if not is_ill_conditioned(source, feeds, index, want, error, tolerance, rng):
                found, wanted = (f"{x.shape} {x.ravel()[:8]}" for x in (got, want))
                return f"{source.get_outputs()[index].name} is {found}, not {wanted}"
            self.tally["ill-conditioned outputs"] += 1
        return None


def settings_for(sketch, model, seed):
    rng = np.random.default_rng([seed, 1])
    wants_attention = not model.functions and rng.random() < (0.6 if sketch.opset == 23 else 0.06)
    return Settings(
        strict=True,
        math=sketch.math,
        opset=23 if wants_attention else None,
        target="onnxruntime" if rng.random() < 0.4 else None,
        equal_dims=["*"] if sketch.names_are_true and rng.random() < 0.5 else [],
        dims={"N": SIZES[0]["N"]} if rng.random() < 0.1 else {},
    )


def save(model, path, external):
    """With `external`, one float weight goes to a file of its own, and so will the result's."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    path.with_suffix(".bin").unlink(missing_ok=True)
    weights = (t for t in model.graph.initializer if t.data_type == t.FLOAT and len(t.dims) > 1)
    if external and (tensor := next(weights, None)) and tensor.raw_data:
        onnx.external_data_helper.set_external_data(tensor, path.with_suffix(".bin").name)
    onnx.save(model, path)


def keeps_promises(model, feeds, settings):
    """Whether the inputs have the sizes that `dims` and `equal_dims` say."""
    sizes = dict(settings.dims)
    for value in model.graph.input:
        for dim, size in zip(
            value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True
        ):
            is_tied = dim.dim_param in sizes or (dim.dim_param and settings.equal_dims)
            if is_tied and sizes.setdefault(dim.dim_param, size) != size:
                return False
    return True


def runs(model, data, sketch, rng, settings):
    """The source's outputs at each of the sizes at which it runs, in each mode.

    Where onnxruntime's optimizations change the source's own answers, only the literal run counts.
    """
    try:
        onnx.checker.check_model(data, full_check=True)
        sessions = {mode: open_session(data, mode=mode) for mode in MODES}
    except Exception:
        return
    tolerance = TOLERANCE[sketch.float_bytes]
    samples = [
        feeds_for(model, sketch, i, rng) for i in range(len(SIZES) if sketch.takes_empty else 3)
    ]
    for feeds in [*samples, with_some_ones(model, samples[0], rng)]:
        literal = None
        for mode, session in sessions.items() if keeps_promises(model, feeds, settings) else ():
            try:
                expected = session.run(None, feeds)
            except Exception:
                break
            literal = literal or expected
            pairs = zip(literal, expected, strict=True)
            is_stable = all(error_of(want, got, tolerance) <= 1 for want, got in pairs)
            if is_stable and (sketch.math == "safe" or all(np.isfinite(x).all() for x in expected)):
                yield mode, session, feeds, expected


def with_some_ones(model, feeds, rng):
    """The inputs with some dynamic axes cut to 1, though their namesakes are not."""
    cut = {}
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        index = (slice(None if d.HasField("dim_value") or rng.random() < 0.7 else 1) for d in dims)
        cut[value.name] = np.array(feeds[value.name][tuple(index)], order="C")
    return cut


def shrunk(model):
    """The model cut down to each of its values in turn."""
    typed = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value for value in (*typed.value_info, *typed.output)}
    for name in (name for node in model.graph.node for name in node.output if name in types):
        needed, nodes = {name}, []
        for node in reversed(model.graph.node):
            if needed.intersection(node.output):
                nodes.insert(0, node)
                needed.update(names_read(node))
        smaller = onnx.ModelProto.FromString(model.SerializeToString())
        inputs, weights = (
            [v for v in vs if v.name in needed]
            for vs in (model.graph.input, model.graph.initializer)
        )
        for dim in types[name].type.tensor_type.shape.dim:
            dim.Clear()
        smaller.graph.CopyFrom(onnx.helper.make_graph(nodes, "g", inputs, [types[name]], weights))
        if types[name].type.HasField("tensor_type"):
            yield smaller


def names_read(node):
    yield from node.input
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
        yield from names_read(inner)


def try_seeds(seeds, verify):
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = Fuzzer(folder, verify=verify)
        problems = list(filter(None, map(fuzzer.check, seeds)))
    return problems, fuzzer.tally, fuzzer.fired


def run_source(seed):
    sketch, model = generate(seed)
    rng, settings = np.random.default_rng(seed), settings_for(sketch, model, seed)
    return len(list(runs(model, model.SerializeToString(), sketch, rng, settings)))


def in_child(function, *arguments):
    """None if the child dies: onnxruntime crashes on some empty tensors."""
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        suppress(BrokenExecutor),
    ):
        return pool.submit(function, *arguments).result()
    return None


def batches(seeds, verify):
    if outcome := in_child(try_seeds, seeds, verify):
        yield outcome
    elif len(seeds) > 1:
        for start in range(0, len(seeds), step := -(-len(seeds) // 8)):
            yield from batches(seeds[start : start + step], verify)
    elif in_child(run_source, seeds[0]) is None:
        yield [], Counter(["sources that crash onnxruntime"]), Counter()
    else:
        yield (
            [f"seed {seeds[0]}: optimizing it or running the result crashes"],
            Counter(),
            Counter(),
        )


def overused_excuses(tally):
    return [
        f"{tally[excuse]} times {excuse} in {tally['graphs']} graphs"
        for excuse, share in EXCUSES.items()
        if tally[excuse] > share * tally["graphs"]
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=1000, help="valid graphs to try")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--verify", action="store_true")
    args, total, fired = parser.parse_args(), Counter(wrong=0), Counter()
    try_seeds(range(20), args.verify)  # children then start with everything imported
    seed = args.seed
    while total["graphs"] < args.graphs:
        for problems, tally, rules in batches(range(seed, seed := seed + BATCH), args.verify):
            print(*(f"{problem}\n\n" for problem in problems), sep="", end="", flush=True)
            total.update(tally, wrong=len(problems))
            fired.update(rules)
    print(f"seeds {args.seed} to {seed - 1}: {dict(total)}, {sum(os.times()[:4]):.0f} CPU s")
    names = [rule.name for step in load_plugins().passes.values() for rule in step.rules]
    print(
        "rarest rules:", {name: fired[name] for name in sorted(names, key=fired.__getitem__)[:12]}
    )
    print(*(overused := overused_excuses(total)), sep="\n")
    return int(bool(total["wrong"] or overused))


if __name__ == "__main__":
    sys.exit(main())
