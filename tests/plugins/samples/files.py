"""Small models' companions, and reading a sample file as the engine does."""

import json

import onnx_ir as ir

from graphmill.engine import load_plugins
from graphmill.engine.samples.dataset import reader_for
from graphmill.engine.testing import parse_model

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog", "sat", "ran", ",", "zoë"]


def write_tokenizer(folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(WORDS), "utf-8")
    config = {"tokenizer_class": "BertTokenizer", "strip_accents": False, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def read(path, inputs, folder=None):
    """The requests in `path` for a model with these inputs, whose companions are beside it."""
    text = f"g ({inputs}) => (float y) {{ y = Constant<value_float = 0.0>() }}"
    model, readers = ir.from_proto(parse_model(text)), load_plugins().sample_readers()
    return list(reader_for(model, readers, folder or path.parent)(path))


def as_lists(requests):
    return [{name: array.tolist() for name, array in request.items()} for request in requests]
