"""Source and candidate each run on their own state, and a late error is not averaged away."""

import numpy as np
import onnx_ir as ir

from graphmill.engine import Answers, Target
from graphmill.engine.samples.scripts import Script
from graphmill.engine.samples.state import State
from graphmill.engine.testing import parse_model
from tests.engine.samples import stateful

STREAM = ir.from_proto(parse_model("g (float[1] u) => (float[1] y) { y = Sin(u) }"))


def drift(error_at):
    """The findings on streams of up to 1,024 steps, with this error at each step."""
    rng, state = np.random.default_rng(0), State({"step": "next"})

    def script(steps):
        first, *later = ({"u": u} for u in rng.normal(size=(steps + 1, 1)))
        return Script(lambda: first | {"step": np.zeros(1, int)}, state, later)

    def source(feeds):
        return {"y": np.sin(99 * feeds["u"]), "next": feeds["step"] + 1}

    def candidate(feeds):
        return source(feeds) | {"y": source(feeds)["y"] + error_at(feeds["step"][0])}

    class Streams(list):
        scripts = tuple(script(8 if number % 8 else 1024) for number in range(24))

    samples = Streams(each.first() for each in Streams.scripts)
    return Answers(STREAM, source, samples).compare(candidate, 0.01)


def test_an_error_that_comes_late_decides():
    late, overall, *_ = drift(lambda step: 0.01 * (step > 512) + 1e-4)
    assert (late.from_step, overall.from_step) == (513, 0)
    assert overall.loss < 0.01 < late.loss


def test_an_error_that_still_grows_is_taken_to_grow_further():
    assert drift(lambda step: 0.003)[0].loss < 0.01
    growing = drift(lambda step: 0.003 * step / 1024)[0]
    assert growing.value > growing.limit > growing.bound


def examine_decoder(head, change):
    model, samples = stateful.merged_decoder()
    source, changed = ir.from_proto(model), ir.from_proto(model)
    weights = changed.graph.initializers[head]
    weights.const_value = ir.tensor(change(weights.const_value.numpy()))
    return Answers(source, Target().load(source), samples[:16]).examine(
        Target().load(changed), 0.01
    )


def test_a_decoder_is_judged_by_its_later_tokens_and_gets_their_agreement():
    same = examine_decoder("later_head", lambda weights: weights * np.float32(1.001))
    assert same.findings[0].loss < 0.01 and all(same.same_tokens)
    broken = examine_decoder("later_head", lambda weights: -weights)
    assert broken.findings[0].loss > 1
    assert (sum(broken.same_tokens), len(broken.same_tokens)) == (16, 16 + 14 * 8 + 2 * 32)
