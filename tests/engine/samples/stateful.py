"""Small models with state, and samples for them."""

import numpy as np
import onnx

from graphmill.engine.testing import parse_model

WIDTH, VOCABULARY = 64, 96


def with_weights(text, weights):
    model = parse_model(text)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def weight(rng, rows, columns, gain=1.0):
    return (gain * rng.standard_normal((rows, columns)) / np.sqrt(rows)).astype(np.float32)


def save(folder, model, samples):
    """Write the model and its samples, and return the model's path and the samples' folder."""
    onnx.save(model, folder / "model.onnx")
    (folder / "samples").mkdir()
    for number, feeds in enumerate(samples):
        np.savez(folder / "samples" / f"{number}.npz", **feeds)
    return folder / "model.onnx", str(folder / "samples")


def integrator(state="state", next_state="next_state"):
    """A stream whose state forgets slowly, so that a small error in `keep` builds up."""
    rng = np.random.default_rng(0)
    text = f"""g (float[N,8] u, float[N,{WIDTH}] {state})
        => (float[N,4] y, float[N,{WIDTH}] {next_state}) {{
        kept = MatMul({state}, keep)  added = MatMul(u, add)  {next_state} = Add(kept, added)
        y = MatMul({next_state}, read) }}"""
    keep = np.eye(WIDTH, dtype=np.float32) * 0.999
    weights = {"keep": keep, "add": weight(rng, 8, WIDTH, 0.05), "read": weight(rng, WIDTH, 4)}
    samples = [
        {"u": rng.standard_normal((1, 8), "f"), state: rng.standard_normal((1, WIDTH), "f")}
        for _ in range(64)
    ]
    return with_weights(text, weights), samples


def merged_decoder(switch="use_cache_branch"):
    """The decoder of a translator as Optimum merges it, with its first calls as samples.

    Its first call has one token and computes the encoder's part of the cache. Later calls take
    the other branch, which has weights of its own, and return a placeholder for that part.
    """
    rng, cache = np.random.default_rng(0), f"float[N,1,?,{WIDTH}]"
    own, cross = "past_key_values.0.decoder.key", "past_key_values.0.encoder.key"

    def answer(tag):
        return f"""{tag}1 = ReduceMean<keepdims=0>({tag}own, two)
            {tag}2 = ReduceMean<keepdims=0>({tag}cross, two)
            {tag}3 = Sum({tag}1, {tag}2, token)  {tag}4 = Tanh({tag}3)
            {tag}logits = MatMul({tag}4, {tag}head)"""

    text = f"""g (int64[N,1] input_ids, float[N,S,{WIDTH}] encoder_hidden_states,
        {cache} "{own}", {cache} "{cross}", bool[1] {switch})
        => (float[N,1,{VOCABULARY}] logits, {cache} "present.0.decoder.key",
            {cache} "present.0.encoder.key") {{
        token = Gather(table, input_ids)  key = Unsqueeze(token, one)
        logits, "present.0.decoder.key", "present.0.encoder.key" = If({switch}) <
            then_branch = later () => (later_logits, later_own, placeholder) {{
                later_own = Concat<axis=2>("{own}", key)  later_cross = Identity("{cross}")
                placeholder = Identity(nothing)  {answer("later_")} }},
            else_branch = first () => (first_logits, first_own, first_cross) {{
                first_own = Identity(key)  keys = MatMul(encoder_hidden_states, project)
                first_cross = Unsqueeze(keys, one)  {answer("first_")} }}> }}"""
    weights = {
        "table": weight(rng, VOCABULARY, WIDTH, 10),
        "project": weight(rng, WIDTH, WIDTH, 2),
        **{f"{tag}_head": weight(rng, WIDTH, VOCABULARY, 4) for tag in ("first", "later")},
        "one": np.array([1]),
        "two": np.array([2]),
        "nothing": np.zeros((0, 1, 1, WIDTH), np.float32),
    }
    empty = np.zeros((1, 1, 0, WIDTH), np.float32)
    samples = [
        {
            "input_ids": np.zeros((1, 1), np.int64),
            "encoder_hidden_states": rng.standard_normal((1, 3 + number % 9, WIDTH), "f"),
            own: empty,
            cross: empty,
            switch: np.array([False]),
        }
        for number in range(64)
    ]
    return with_weights(text, weights), samples


def seconds_by_float_weights(model, _):
    """A clock by which quantizing always pays, so that the result does not depend on this CPU."""
    floats = (t for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT)
    return 1e-3 + 1e-5 * sum(tensor.ByteSize() for tensor in floats)
