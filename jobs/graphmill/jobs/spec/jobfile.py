"""Read a job file. Every error names the file, the line and the key."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.engine.passes.registry import load_plugins
from graphmill.engine.settings import Settings
from graphmill.jobs.spec.job import Job, Terms
from graphmill.jobs.spec.plugin_files import local_copies
from graphmill.jobs.stores import normalize, opener_of, use_plugin_files
from graphmill.jobs.stores.built_in import register_stores

_MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000  # once aliases are expanded
_MAX_DEPTH = 32
_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"
_QUOTES = "a pattern that starts with * needs quotes, as does @"
_HINTS = {
    "alias": _QUOTES,
    "'@'": _QUOTES,
    "'\\t'": "indent with spaces, not tabs",
    "'`'": "remove the lines of backticks that were copied with the text",
    "mapping values": "check the indentation, and that a plain space follows each colon above",
}
"""Advice to add to PyYAML's message, by a phrase in it."""

Key = tuple[str | int, ...]


def load_job(path: str | Path, *, check_passes: bool = True) -> Job:
    """Read a job file, or raise ConfigError. Its relative paths start at its own folder."""
    document = _Document(Path(path))
    try:
        job = Job.model_validate(document.values)
    except ValidationError as error:
        raise document.invalid(error) from None
    _check_schemes(job, document, strict=check_passes)
    job._file = normalize(str(Path(path).absolute()))
    if check_passes:
        _check_passes(job, document)
    return job


class _Document:
    """A job file's values, with the line on which each key stands."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[Key, int] = {(): 1}
        self._count = 0
        self.addresses: dict[Key, str] = {}
        try:
            self._loader = yaml.SafeLoader(self._content())
            root = self._loader.get_single_node()
            if not isinstance(root, yaml.MappingNode):
                raise self.error((), "expected keys such as `sources:` and `output:`")
            self.values = self._value(root, ())
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            reason = ", ".join(filter(None, (error.context, error.problem)))
            reason += next((f"; {hint}" for sign, hint in _HINTS.items() if sign in reason), "")
            raise ConfigError(f"{path}:{mark.line + 1 if mark else 1}: {reason}") from None
        except yaml.reader.ReaderError as error:
            fault = "a control character" if error.encoding == "unicode" else "a byte"
            raise ConfigError(
                f"{path}: {fault} at position {error.position} is not UTF-8 text; "
                "save the file as plain UTF-8"
            ) from None
        except (yaml.YAMLError, RecursionError):
            raise ConfigError(f"{path}: not a YAML job file") from None

    def error(self, key: Key, reason: object) -> ConfigError:
        line = next(self._lines[key[:n]] for n in range(len(key), -1, -1) if key[:n] in self._lines)
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)
        return ConfigError(f"{self._path}:{line}: {f'{name[1:]}: ' if key else ''}{reason}")

    def invalid(self, error: ValidationError) -> ConfigError:
        # A misspelt key is reported as both unknown and missing. The first is more useful.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        *path, last = first["loc"] or ("",)
        key: Key = ()
        for part in path:  # leave out the parts that pydantic adds for unions
            key += (part,) if (*key, part) in self._lines else ()
        if first["type"] == "extra_forbidden":
            return self.error(
                (*key, last), unknown_name("key", str(last), _keys_under(first["loc"]))
            )
        if first["type"] == "missing":
            return self.error(key, f"`{last}` is missing")
        key += (last,) if (*key, last) in self._lines else ()
        return self.error(key, first["msg"].removeprefix("Value error, "))

    def _content(self) -> bytes:
        try:
            with self._path.open("rb") as file:
                content = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{self._path}: {error.strerror}") from None
        if len(content) > _MAX_BYTES:
            raise ConfigError(f"{self._path}: a job file may have 1 MiB at most")
        return content

    def _value(self, node: yaml.Node, key: Key) -> Any:
        self._count += 1
        if self._count > _MAX_VALUES or len(key) > _MAX_DEPTH:
            raise self.error(key[:1], "aliases or nesting make the file too large")
        self._lines.setdefault(key, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*key, at)) for at, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return dict(self._items(node, key))
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self.error(key, f"unknown tag {node.tag}; put the value in quotes")
        return self._scalar(node, key)

    def _items(self, node: yaml.MappingNode, key: Key) -> Iterator[tuple[str, Any]]:
        """Yield a table's items. Those merged in with `<<` come first, so that its own win."""
        seen: dict[str, int] = {}
        for name, value in sorted(node.value, key=lambda item: item[0].tag != _MERGE):
            line = name.start_mark.line + 1
            if name.tag == _MERGE:
                for table in reversed(value.value) if value.id == "sequence" else [value]:
                    if not isinstance(merged := self._value(table, key), dict):
                        raise self.error(key, "`<<` takes a table")
                    yield from merged.items()
                continue
            if not isinstance(name, yaml.ScalarNode):
                raise ConfigError(f"{self._path}:{line}: a key must be a plain name")
            self._lines[(*key, name.value)] = line
            if name.value in seen:
                raise self.error((*key, name.value), f"already given on line {seen[name.value]}")
            seen[name.value] = line
            yield name.value, self._value(value, (*key, name.value))

    def _scalar(self, node: yaml.Node, key: Key) -> Any:
        """Return a value as text, for the job's schema to convert, and resolve it if it is a path.

        YAML's own guesses would make a number of a folder named 2026, 010 or 1:30.
        """
        if node.tag == _NULL:
            raise self.error(key, "has no value; give it one, or remove it")
        text: str = node.value
        named = tuple(part for part in key if isinstance(part, str))
        if named[:1] in (("overrides",), ("variants",)):
            named = named[1 if named[0] == "overrides" else 2 :]
        if named in _PATHS:
            try:
                location = normalize(text, self._path.absolute().parent)
            except ConfigError as error:
                raise self.error(key, error) from None
            if "://" in location:
                self.addresses[key] = location
            return location
        typed = named[:1] in (("options",), ("version",), ("verify",))
        if typed and node.tag.endswith(":bool"):
            return self._loader.construct_object(node)
        return int(text) if typed and node.tag.endswith(":int") and text.isdecimal() else text


_PATHS = {
    ("sources",),
    ("sources", "path"),
    ("output",),
    ("state",),
    ("plugins",),
    ("report",),
    ("metrics", "file"),
    ("samples",),
    ("inputs",),
    ("verify", "inputs"),
    ("verify", "libraries"),
}


def _keys_under(key: Key) -> list[str]:
    """List the keys that are allowed beside the last part of `key`."""
    model: type[BaseModel] = Job
    for part in key[:-1]:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    return [*model.model_fields, *(["inputs"] if issubclass(model, Terms) else [])]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _check_schemes(job: Job, document: _Document, strict: bool) -> None:
    """Make the stores of the job's plugin files known, and check that each address has a store.

    Without `strict`, only the output and the state are checked: `status` reads nothing else.
    """
    checked = set(register_stores())
    for key, address in document.addresses.items():
        scheme = address.partition("://")[0]
        if scheme not in checked and (strict or key[0] in ("output", "state")):
            checked.add(scheme)
            try:
                use_plugin_files(local_copies(job.plugins))
                opener_of(address)
            except ConfigError as error:
                raise document.error(key, error) from None


def _check_passes(job: Job, document: _Document) -> None:
    """Check the names of passes, rules and options key by key, so that an error has a line."""
    from graphmill.engine.passes.chain import plan_chain

    try:
        registry = load_plugins(files=local_copies(job.plugins))
    except ConfigError as error:
        raise document.error(("plugins",), error) from None
    layers: list[tuple[Key, Terms]] = [((), job.terms())]
    layers += [(("overrides", at), job.terms((one,))) for at, one in enumerate(job.overrides)]
    layers += [(("variants", name), job.terms((one,))) for name, one in job.variants.items()]
    for prefix, terms in layers:
        trials: dict[Key, Settings] = {("skip",): Settings(chain=(), skip=terms.skip)}
        for name, values in terms.options.items():
            trials["options", name] = Settings(chain=(), options={name: values})
        trials["chain",] = terms.settings()
        for key, settings in trials.items():
            try:
                plan_chain(settings, registry)
            except ConfigError as error:
                raise document.error((*prefix, *key), error) from None
