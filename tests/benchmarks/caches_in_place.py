"""Rewrite a decoder's cache, generate with it, and measure a token beside the model as it was.

python -m tests.benchmarks.caches_in_place MODEL.onnx PROMPT.npz OUTPUT.onnx

The prompt is a sample with an empty cache. MODEL may be a quantized result.
"""

import sys

import numpy as np

from graphmill.engine import Settings, find_state, open_session, optimize, read_arrays, runner
from graphmill.plugins.inplace import Stepper

NEW_TOKENS, MAX_TOKENS = 200, 1003


def main(source, sample, output):
    prompt = read_arrays(sample)
    settings = Settings(options={"inplace": {"cache": MAX_TOKENS}}, strict=True)
    result = optimize(source, settings, output=output).result
    report = result.passes[-1]
    print(result.verification, report.rewrites, report.warnings, *report.details["token_costs"])

    run, stepper = runner(open_session(source, mode="serving")), Stepper(output)
    feeds, outputs = prompt, run(prompt)
    state, same = find_state(feeds, outputs), 0
    logits = stepper.step({state.tokens: prompt[state.tokens]})["logits"]
    for _ in range(NEW_TOKENS):
        feeds = {**feeds, **state.next_token(feeds, outputs, prompt), **state.carry(feeds, outputs)}
        same += np.array_equal(logits[:, -1:].argmax(-1), feeds[state.tokens])
        outputs, logits = run(feeds), stepper.step({state.tokens: feeds[state.tokens]})["logits"]
    print(f"{same} of {NEW_TOKENS} greedy tokens are the same")


if __name__ == "__main__":
    main(*sys.argv[1:])
