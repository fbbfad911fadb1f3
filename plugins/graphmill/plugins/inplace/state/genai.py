"""Describe a decoder whose caches are in place to onnxruntime-genai."""

import json
import re

import onnx_ir as ir

from graphmill.engine import Context, ModelError
from graphmill.plugins.inplace.state.record import StateRecord


def emit_genai_folder(ctx: Context, record: StateRecord) -> None:
    """That library wants a folder with its configuration and the model, so the model is copied."""
    graph, aliases = ctx.model.graph, record.aliases
    inputs = {str(value.name): value for value in graph.inputs if not value.is_initializer()}
    logits = next(v for v in graph.outputs if all(v.name != alias.output for alias in aliases))
    names = {"input_ids": record.tokens, "attention_mask": record.mask}
    names |= {"position_ids": "position_ids"} if "position_ids" in inputs else {}
    pasts, presents = _patterns([a.input for a in aliases]), _patterns([a.output for a in aliases])
    vocabulary = logits.shape[-1] if logits.shape else None
    problems = {
        "a cache is not in place": any(a.refused or a.kind != "growing" for a in aliases),
        "the caches are not named as keys and values by layer": not (pasts and presents),
        "the model has inputs that it does not know": len(inputs) != len(names) + len(aliases),
        "the size of the vocabulary is not declared": not isinstance(vocabulary, int),
        "no config.json beside the model gives eos_token_id": not ctx.samples.end_tokens,
    }
    if problem := next((text for text, holds in problems.items() if holds), None):
        raise ModelError(f"inplace: onnxruntime-genai cannot serve this model, because {problem}")
    _, heads, _, size = inputs[aliases[0].input].shape or ir.Shape([])
    decoder = {
        "filename": "model.onnx",
        "head_size": size,
        "num_key_value_heads": heads,
        "num_hidden_layers": len(aliases) // 2,
        "inputs": {**names, "past_key_names": pasts[0], "past_value_names": pasts[1]},
        "outputs": {
            "logits": logits.name,
            "present_key_names": presents[0],
            "present_value_names": presents[1],
        },
    }
    model = {
        "type": "decoder",
        "context_length": record.max_tokens,
        "vocab_size": vocabulary,
        "eos_token_id": ctx.samples.end_tokens,
        "pad_token_id": ctx.samples.end_tokens[0],
        "decoder": decoder,
    }
    search = {"max_length": record.max_tokens, "past_present_share_buffer": True}
    ctx.emit(".genai/genai_config.json", json.dumps({"model": model, "search": search}, indent=1))
    ctx.emit(".genai/model.onnx", ctx.model)


def _patterns(names: list[str]) -> list[str]:
    """The names of keys and of values with `%d` for the layer, if they all follow those two."""
    patterns = [re.sub(r"\d+", "%d", name, count=1) for name in names[:2]]
    layers = range(len(names) // 2)
    expected = [pattern.replace("%d", str(layer)) for layer in layers for pattern in patterns]
    return patterns if names and expected == names else []
