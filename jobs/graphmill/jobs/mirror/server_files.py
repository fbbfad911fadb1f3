"""The files that servers load beside a model: those with known names, and those that are named.

A word in a name proves nothing, since `user_tokens.json` is no vocabulary. So each list here is
closed, and a file with any other name must be named by a configuration file.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from posixpath import basename, dirname, join, normpath

from graphmill.jobs.mirror import mlmodel, triton
from graphmill.jobs.stores.base import folders_above

_KNOWN = re.compile(
    r"""(config|tokenizer|special_tokens_map|added_tokens|normalizer|modules|model_index)\.json
    | (tokenizer|(video_)?preprocessor|processor|generation|genai|quantize|ort|scheduler
        |sentence_bert|feature_extractor)_config\.json
    | config_sentence_transformers\.json | model-settings\.json | chat_template\.(jinja|json)
    | (spiece|spm|tokenizer|sentencepiece(\.bpe)?|bpe)\.model | \w+\.(spm|tiktoken)
    | ((source|target|entity)_)?vocab(ulary|-src|-tgt)?\.(txt|json)
    | (merges|tokens|lexicon(-(us-en|gb-en|zh))?|bpe_simple_vocab_16e6)\.txt
    | ((imagenet(1k|21k)?|coco|voc|cifar10|cifar100)[_-])?
        (labels?|classes|class_names|class_index|label_?map|synsets?|synset_words)
        \.(txt|json|csv|names)
    | (coco|voc|obj|imagenet)\.names
    # PaddleOCR's configuration, and its dictionaries by language
    | inference\.yml | ppocr_keys_v1\.txt | ppocrv\d(_[a-z]+)?_dict\.txt
    | ((en|ic15|arabic|chinese_cht|cyrillic|devanagari|french|german|japan|ka|korean|latin|ta|te
        |table|table_structure)_)?dict(_ch)?\.txt""",
    re.VERBOSE | re.IGNORECASE,
)
_PARTS = re.compile(r"tokenizer(_\d)?|scheduler|feature_extractor|\d_(Pooling|Normalize)|voices")
_OWN_ENDING = re.compile(r"(\.onnx)?\.(json|txt|ya?ml)")
_DICTIONARY_KEY = re.compile(
    r"(?m)^\s*(?:character_dict|(?:rec_)?keys)_path:[ \t]*['\"]?([^'\"#\n]+)"
)


def is_known(file_name: str) -> bool:
    return bool(_KNOWN.fullmatch(file_name))


def is_known_ending(ending: str) -> bool:
    """Whether a model's stem and this ending name a file of its own, as `voice.onnx.json` does."""
    return bool(_OWN_ENDING.fullmatch(ending)) or is_known(ending.removeprefix(".onnx")[1:])


class ServerFiles:
    """Says which of a source's files a server needs. `read` gives a configuration file's bytes."""

    def __init__(
        self, names: Collection[str], models: Collection[str], read: Callable[[str], bytes]
    ) -> None:
        self._models, self._read = models, read
        self._model_folders = {folder for model in models for folder in folders_above(model)}
        self._triton = triton.Repository(names, models, read)
        self._mlflow = {dirname(name) for name in names if basename(name) == mlmodel.FILE}
        self._configs = defaultdict(list)
        for name in names:
            for config, can_name, reader in _READERS:
                if re.fullmatch(config, basename(name)):
                    self._configs[dirname(name)].append((name, can_name, reader))
        self._named: dict[str, set[str]] = {}

    def scope_of(self, name: str) -> str:
        """The nearest folder above the file that holds a model, at any depth."""
        return next(folder for folder in folders_above(name) if folder in self._model_folders)

    def is_of_other_model(self, name: str) -> bool:
        """Whether the file is part of a Triton or MLflow model that is not ONNX."""
        mlflow = next((up for up in folders_above(name) if up in self._mlflow), None)
        is_mlflow = mlflow is not None and mlflow not in self._model_folders
        return is_mlflow or self._triton.is_of_other_backend(name)

    def is_needed(self, name: str) -> bool:
        """Whether the file's name is a known one, or a configuration file gives it."""
        folder, scope = dirname(name), self.scope_of(name)
        is_part = dirname(folder) == scope and _PARTS.fullmatch(basename(folder))
        is_voice = basename(folder) == "voices" and name.endswith(".bin")
        return (
            bool((folder == scope or is_part) and (is_voice or is_known(basename(name))))
            or (folder in self._mlflow and basename(name) in mlmodel.OWN_FILES)
            or re.sub(r"[_-](labels|classes|vocab)\.txt$", ".onnx", name) in self._models
            # sherpa-onnx keeps `tiny-tokens.txt` beside `tiny-encoder.onnx`.
            or re.sub(r"-tokens\.txt$", "-encoder.onnx", name) in self._models
            or self._triton.is_needed(name)
            or name in self._named_above(name)
        )

    def is_in_needed_folder(self, name: str) -> bool:
        """Whether a server is given a whole folder, whose files could have any names."""
        is_named = not self._named_above(name).isdisjoint(folders_above(name))
        return is_named or self._triton.is_in_needed_folder(name)

    def _named_above(self, name: str) -> set[str]:
        """The paths that configuration files name. Only those that could name `name` are read."""
        named = set()
        for folder in folders_above(name):
            for config, can_name, reader in self._configs.get(folder, ()):
                if re.search(can_name, name.removeprefix(folder).lstrip("/")):
                    named |= self._named_by(config, reader)
        return named

    def _named_by(self, config: str, reader: Callable[[bytes], Iterator[str]]) -> set[str]:
        if config not in self._named:
            named, folder = self._named.setdefault(config, set()), dirname(config)
            # No server loads a file of another form, so it names nothing.
            with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
                paths = map(normpath, reader(self._read(config)))
                named.update(join(folder, path) for path in paths if path != ".")
        return self._named[config]


def _modules(content: bytes) -> Iterator[str]:
    """sentence-transformers' steps after the model: their folders, and any code of their own."""
    for module in json.loads(content):
        yield module["path"]
        yield _file_of_class(module.get("type", ""))


def _remote_code(content: bytes) -> Iterator[str]:
    """The classes that Transformers imports from beside the model."""
    classes = json.loads(content).get("auto_map", {})
    for value in classes.values() if isinstance(classes, dict) else [classes]:
        yield from map(_file_of_class, filter(None, [value] if isinstance(value, str) else value))


def _file_of_class(name: str) -> str:
    return f"{name.rpartition('.')[0]}.py"


def _dictionaries(content: bytes) -> Iterator[str]:
    """PaddleOCR's and RapidOCR's paths start at a working folder that we do not know."""
    for path in _DICTIONARY_KEY.findall(content.decode("utf-8-sig")):
        parts = path.strip().strip("/").split("/")
        yield from ("/".join(parts[at:]) for at in range(len(parts)))


_READERS = (
    (mlmodel.FILE, "", mlmodel.files_named),
    (r"modules\.json", r"/|\.py$", _modules),
    (r"(tokenizer_|preprocessor_|processor_)?config\.json", r"^[^/]+\.py$", _remote_code),
    (r".+\.ya?ml", r"\.txt$", _dictionaries),
)
"""A configuration file's name, the paths that it can name, and the function that finds them."""
