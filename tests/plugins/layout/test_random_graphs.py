"""Random plans for the engine's random graphs, at sizes down to zero."""

import numpy as np
import pytest

from graphmill.engine import Settings
from graphmill.plugins.layout.executor import run_ranks
from tests.engine.differential.fuzzer import runs
from tests.engine.differential.generator import generate
from tests.plugins.layout import rig


def exceeds_float16(array):
    return array.dtype.kind == "f" and (np.abs(array[np.isfinite(array)]) > 65504).any()


def faults(seeds):
    compared = 0
    for seed in seeds:
        sketch, model = generate(seed)
        # The ranks refuse inputs whose dimensions of one name differ.
        rng, settings = np.random.default_rng(seed), Settings(equal_dims=["*"])
        cases = list(runs(model, model.SerializeToString(), sketch, rng, settings))
        cases = [(feeds, expected) for mode, _, feeds, expected in cases if mode == "literal"]
        if sketch.float_bytes == 2:
            # One session computes float16 in float, so it may not overflow where a transfer does.
            cases = [case for case in cases if not any(map(exceeds_float16, case[1]))]
        if not cases:
            continue
        mesh = ("x=2", "x=3", "x=2,y=2")[seed % 3]
        try:
            ranks = rig.ranks_for(rig.random_plan(model, mesh, seed, {"N": 4, "M": 4}))
            for feeds, expected in cases:
                compared += 1
                got = run_ranks(ranks, feeds)
                for output, want in zip(model.graph.output, expected, strict=True):
                    near = 2e-2 if want.dtype == np.float16 else 2e-4 * (want.dtype.kind == "f")
                    np.testing.assert_allclose(got[output.name], want, near, near, strict=True)
        except Exception as error:
            yield f"seed {seed}: {error!r:.400}"
    assert compared > len(seeds)


@pytest.mark.slow
def test_random_plans_compute_the_same():
    assert not list(faults(range(150)))
