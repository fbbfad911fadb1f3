"""A tiny translation model in the files that Optimum exports, and a lossy pass for it."""

import json
from itertools import product

import numpy as np
import onnx

from graphmill.engine.testing import parse_model
from tests.plugins.samples.files import WORDS, write_tokenizer

WIDTH, WORD_COUNT = 32, len(WORDS)
REQUESTS = [" ".join(words) for words in product(WORDS[5:9], repeat=3)]
_CACHE = f"float[batch, 1, length, {WIDTH}]"
_ENCODED = f"float[batch, source, {WIDTH}] encoder_hidden_states"
_PAST = f'{_CACHE} "past_key_values.0.decoder.key", {_CACHE} "past_key_values.0.encoder.key"'
_LOGITS = f'float[batch, new, {WORD_COUNT}] logits, float[?, ?, ?, ?] "present.0.decoder.key"'
_OWN, _CROSS = '"present.0.decoder.key"', '"present.0.encoder.key"'
_EMBED = "h = Gather(table, input_ids)  keys = Unsqueeze(h, one)"
_PROJECT = "projected = MatMul(encoder_hidden_states, cross)"
_APPEND = 'Concat<axis = 2>("past_key_values.0.decoder.key", keys)'


def _attend(own, cross):
    return f"""a = ReduceMean<keepdims = 0>({own}, two)  b = ReduceMean<keepdims = 0>({cross}, two)
        sum = Sum(h, a, b)  squashed = Tanh(sum)  logits = MatMul(squashed, head)"""


GRAPHS = {
    "encoder_model": f"""(int64[batch, source] input_ids)
        => (float[batch, source, {WIDTH}] last_hidden_state)
        {{ h = Gather(table, input_ids)  sums = CumSum(h, one)  context = ReduceMean(sums, one)
        mixed = Add(sums, context)  last_hidden_state = MatMul(mixed, mix) }}""",
    "decoder_model": f"""(int64[batch, new] input_ids, {_ENCODED})
        => ({_LOGITS}, float[?, ?, ?, ?] {_CROSS}) {{
        {_EMBED}  {_OWN} = Identity(keys)  {_PROJECT}  {_CROSS} = Unsqueeze(projected, one)
        {_attend(_OWN, _CROSS)} }}""",
    "decoder_with_past_model": f"""(int64[batch, new] input_ids, {_PAST}) => ({_LOGITS}) {{
        {_EMBED}  {_OWN} = {_APPEND}  {_attend(_OWN, '"past_key_values.0.encoder.key"')} }}""",
    "decoder_model_merged": f"""(int64[batch, new] input_ids, {_ENCODED}, {_PAST},
        bool[1] use_cache_branch) => ({_LOGITS}, float[?, ?, ?, ?] {_CROSS}) {{
        {_EMBED}  {_OWN} = {_APPEND}
        {_CROSS} = If(use_cache_branch) <
            then_branch = later () => (kept) {{ kept = Identity("past_key_values.0.encoder.key") }},
            else_branch = first () => (made) {{ {_PROJECT}  made = Unsqueeze(projected, one) }}>
        {_attend(_OWN, _CROSS)} }}""",
}

NOISE = '''
import numpy as np
import onnx_ir as ir
from graphmill.engine import Options, hookimpl

class Noise(Options):
    size: float = 0.001
    encoder: float = 1.0

def noise(ctx, options: Noise):
    """Disturb the last weight, and by less after each refusal."""
    weights = ctx.model.graph.initializers
    weight = weights.get("mix") or weights["head"]
    size = options.size * (options.encoder if "mix" in weights else 1)
    size /= 4 ** len(ctx.retries.refusals)
    array = weight.const_value.numpy()
    factors = 1 + size * np.random.default_rng(0).normal(size=array.shape)
    weight.const_value = ir.tensor((array * factors).astype(np.float32), name=weight.name)
    ctx.count("noise")
    ctx.detail(held_out=sorted(request.digest.hex() for request in ctx.samples.held_out.requests))
    ctx.retries.is_offered = True

@hookimpl
def register_passes(registry):
    registry.transform("noise", noise, once=True, phase="lossy")
'''


def write_pipeline(folder, parts=tuple(GRAPHS), seed=0, gain=1.0):
    """`gain` makes the decoder more sensitive to the encoder's output."""
    rng, square = np.random.default_rng(seed), (WIDTH, WIDTH)
    shapes = {"table": (WORD_COUNT, WIDTH), "mix": square, "cross": square}
    weights = {name: rng.normal(size=shape) / 3 for name, shape in shapes.items()}
    weights |= {"head": rng.normal(size=(WIDTH, WORD_COUNT)), "cross": gain * weights["cross"]}
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    write_tokenizer(folder)
    for part in parts:
        model = parse_model(f"g {GRAPHS[part]}")
        for name, array in {**weights, "one": np.array([1]), "two": np.array([2])}.items():
            if f"({name}," in GRAPHS[part] or f", {name})" in GRAPHS[part]:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        onnx.save(model, folder / f"{part}.onnx")
    config = {"decoder_start_token_id": 2, "eos_token_id": [*range(3, 11)]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    (folder / "samples.txt").write_text("\n".join(REQUESTS))
