"""The manual's reference tables, made from help texts and docstrings.

A page calls these functions between cog's markers. `python -m tests.reference` rewrites the tables,
and with `--check` it only says whether they are current.
"""

import ast
import inspect
import json
import re
import sys
from functools import cache
from itertools import pairwise
from typing import Literal, get_args, get_origin

import click
from cogapp import Cog
from pydantic_core import to_jsonable_python

from graphmill.engine import load_plugins
from graphmill.engine.passes.registry import HOOKS, Hooks
from graphmill.jobs.cli import main
from graphmill.jobs.metrics.families import Families
from tests import public_names
from tests.manual import PAGES

EXPLAINED_IN = {
    "accuracy.md#labels": "metric",
    "accuracy.md#models-with-state": "feedback",
    "clusters.md": "address",
    "clusters.md#choosing-nodes": "resources labels",
    "clusters.md#on-one-machine": "executor",
    "clusters.md#waiting": "max_wait",
    "float16.md": "float16",
    "fold.md#what-rules-may-assume": "math",
    "interface.md": "input_shapes outputs cut_inputs freeze_weights",
    "job-files.md#variants": "variants",
    "operations.md#metrics": "metrics metrics_file",
    "operations.md#savings": "measure requests_per_day",
    "operations.md#schedules": "schedule",
    "output.md#companions": "companions",
    "output.md#external-data": "load_time",
    "output.md#history-rollback-and-pins": "history",
    "output.md#other-peoples-files": "adopt",
    "output.md#pruning": "prune",
    "patterns.md#dimensions-of-the-same-name": "equal_dims",
    "quantize.md": "goal",
    "samples.md": "inputs",
    "samples.md#where-they-are-found": "samples",
    "targets.md": "target",
    "verification.md": "verify no_verify",
    "writing-plugins.md#gates": "gates",
    "writing-plugins.md#on-a-cluster": "plugins",
}
"""The settings that each section of the manual explains."""

TOPICS = {
    "Optimizing a model": ("engine.one_model", "engine.settings", "engine.errors", "engine.goal"),
    "Results": ("engine.result",),
    "Jobs": ("jobs.api", "jobs.spec", "jobs.state"),
    "Passes": ("engine.passes", "engine.option_types", "engine.progress", "engine.effort"),
    "Rules and edits": ("engine.rewrite",),
    "Shapes": ("engine.shapes",),
    "Graphs and tensors": ("engine.model",),
    "Samples": ("engine.samples", "engine.verify"),
    "Gates": ("engine.gates",),
    "Targets and sessions": ("engine.runtime",),
    "Commands": ("engine.files", "engine.workers"),
    "Stores": ("jobs.stores",),
    "The testing kit": ("engine.testing",),
}
"""The sections of the list of public names, with the packages that define each one's names."""


def flags(name, without=None):
    """A command's flags, but for those that it shares with the command `without`."""
    shared = set(_flag_rows(without)) if without else set()
    _table(["Flag", "Meaning"], [row for row in _flag_rows(name) if row not in shared])


def commands(*names, without=None):
    """Each command's usage and description, followed by its flags."""
    shared, rows = set(_flag_rows(without)) if without else set(), []
    for name in names:
        command = main.get_command(None, name)
        usage = " ".join([name, *command.collect_usage_pieces(click.Context(command))[1:]])
        rows.append((f"`graphmill {usage}`", _with_code(_required(command.help, name))))
        rows += [row for row in _flag_rows(name) if row not in shared]
    _table(["Command or flag", "Meaning"], rows)


def _with_code(help_text):
    return re.sub(r"(?<![`\w-])(--[\w-]*\w)", r"`\1`", help_text)


def _flag_rows(name):
    command = main.get_command(None, name)
    for option in (p for p in command.params if isinstance(p, click.Option)):
        spelling, _ = option.get_help_record(click.Context(command))
        text = _with_code(_required(option.help, spelling))
        text = re.sub(r"\s*\[default: (.*)\]", r" Default: \1.", text)
        notes = [f"Default: {option.default}."] * bool(option.show_default)
        notes += ["Required."] * option.required + ["Repeatable."] * option.multiple
        is_own = command.callback.__module__.startswith("graphmill.plugins")
        link = "" if is_own else _link(option.name)
        yield f"`{spelling}`", " ".join([text, *notes]) + link


def keys(kind, without=None):
    """The keys of a job file's table, but for those that it has from the class `without`."""
    inherited = without.model_fields if without else {}
    fields = [field for field in _fields(kind) if field[0] not in inherited]
    rows = [(f"`{name}`", default, text + _link(name)) for name, default, text in fields]
    _table(["Key", "Default", "Meaning"], rows)


def inner_keys(kind, *names):
    """The keys of the tables that stand under these keys."""
    rows = [
        (f"`{outer}.{name}`", default, text)
        for outer in names
        for name, default, text in _fields(kind.model_fields[outer].annotation)
    ]
    _table(["Key", "Default", "Meaning"], rows)


def options(name):
    """The options of a pass."""
    fields = _fields(_registry().passes[name].options)
    rows = [(f"`{name}.{key}`", default, text) for key, default, text in fields]
    _table(["Option", "Default", "Meaning"], rows)


def _fields(kind):
    for name, field in kind.model_fields.items():
        text = _about(kind, name)
        if get_origin(field.annotation) is Literal and len(get_args(field.annotation)) > 1:
            unnamed = any(f"`{choice}`" not in text for choice in get_args(field.annotation))
            text += f" One of {_quoted(get_args(field.annotation))}." * unnamed
        yield name, "required" if field.is_required() else _default(field), text


def _default(field):
    value = None if field.default_factory else to_jsonable_python(field.default)
    if value in (None, "", [], {}):
        return ""
    text = f"{value:g}" if isinstance(value, float) else json.dumps(value).strip('"')
    return f"`{text}`"


def rules(name):
    """The rules of a pass."""
    _rule_table("Rule", _registry().passes[name].rules)


def forms(name):
    """The forms that a plugin offers to `lower`."""
    _rule_table("Form", _registry().plugins[name].forms)


def _rule_table(heading, rules):
    """Where several patterns have one name, the first describes it."""
    rows = {}
    for rule in rules:
        level = f" Needs `--math {rule.math}`." * (rule.math != "safe")
        if rule.name not in rows:
            whole = rule.to.__doc__ or ""
            text = whole if rule.summary and whole.startswith(rule.summary) else rule.summary
            rows[rule.name] = f"`{rule.name}`", _required(text, rule.name) + level
    _table([heading, "What it does"], rows.values())


def metrics():
    """Graphmill's own metrics, then those of its passes."""
    rows = [
        (
            f"`{found.name.removeprefix('graphmill_')}{'_total' * (found.type == 'counter')}`",
            found.type,
            _quoted(family._labelnames[1:]),
            found.documentation,
        )
        for family in Families()._families
        for found in family.describe()
    ]
    for plugin in _registry().plugins.values():
        if plugin.is_built_in:
            rows += [(f"`{k}`", "gauge", "`statistic`", text) for k, text in plugin.metrics.items()]
    _table(["Name", "Type", "Labels", "Meaning"], rows)


def hooks():
    rows = [(_signed(name, getattr(Hooks, name)), _about(Hooks, name)) for name in HOOKS]
    _table(["Hook", "What it does"], rows)


def names():
    """Every public name by topic: the functions and values first, then each class."""
    by_topic = {topic: [] for topic in TOPICS}
    for module, name, value in public_names.public():
        home, text = _definition(name, value)
        place = home.removeprefix("graphmill.")
        topics = [topic for topic, packages in TOPICS.items() if place.startswith(packages)]
        assert topics, f"{name} is defined in {home}, which belongs to none of the TOPICS"
        by_topic[topics[0]].append((module, name, value, _required(text, name)))
    for topic, found in by_topic.items():
        print(f"## {topic}")
        classes = [entry for entry in found if public_names.members(entry[2])]
        if others := [entry for entry in found if entry not in classes]:
            rows = [(_signed(name, value), text) for _, name, value, text in others]
            _table([f"In `{others[0][0]}`", "Meaning"], rows)
        for module, name, value, text in classes:
            print(f"### `{name}`")
            _table([f"In `{module}`", "Meaning"], [(f"`{name}`", text), *_member_rows(value)])


def _member_rows(kind):
    """Inherited members stand with the public class that has them, and keys with the job file."""
    bases = [v for _, _, v in public_names.public() if any(v is base for base in kind.__mro__[1:])]
    if bases and bases[0].__name__ != "Options":
        yield (
            "",
            f"It also has the members of [`{bases[0].__name__}`](#{bases[0].__name__.lower()}).",
        )
    members = public_names.members(kind)
    if kind.__module__.startswith("graphmill.jobs.spec") or kind.__name__ == "Settings":
        yield "", "Its fields are [keys of a job file](job-files.md#keys)."
        members = {name: what for name, what in members.items() if name not in kind.model_fields}
    rows = {}
    for name in sorted(members, key=[*_docstrings_of(kind)].index):
        if not any(name in public_names.members(base) for base in bases):
            rows.setdefault(_about(kind, name), []).append(_signed(name, members[name]))
    yield from ((", ".join(names), text) for text, names in rows.items())


def _definition(name, value):
    """The module that defines a public name, and its docstring there."""
    for module in [m for key, m in sys.modules.items() if key.startswith("graphmill.")]:
        if vars(module).get(name) is value and name in (texts := _docstrings(module)):
            return module.__name__, texts[name]
    raise AssertionError(f"no module of ours defines {name}")


def _about(kind, name):
    return _required(_docstrings_of(kind)[name], f"{kind.__name__}.{name}")


def _docstrings_of(kind):
    found = {}
    for base in reversed([b for b in kind.__mro__ if b.__module__.startswith("graphmill")]):
        for name, text in _docstrings(sys.modules[base.__module__], base.__name__).items():
            found[name] = text or found.get(name)
    return found


@cache
def _tree(module):
    return ast.parse(inspect.getsource(module))


@cache
def _docstrings(module, class_name=None):
    """The docstring of each name that a module or one of its classes defines, or else None."""
    body = _tree(module).body
    if class_name:
        body = [*next(node.body for node in body if getattr(node, "name", None) == class_name)]
        for method in [node for node in body if isinstance(node, ast.FunctionDef)]:
            for step, after in pairwise([*method.body, None]):
                if (
                    isinstance(step, ast.Assign | ast.AnnAssign)
                    and ast.unparse(step)[:5] == "self."
                ):
                    body += [step, after if isinstance(after, ast.Expr) else None]
    found = {}
    for node, after in pairwise([*body, None]):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                found[name] = ast.get_docstring(node) or found.get(name)
            case ast.AnnAssign(target=target) | ast.Assign(targets=[target]):
                name = ast.unparse(target).removeprefix("self.")
                is_text = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
                found[name] = after.value.value if is_text else found.get(name)
    for first, second in pairwise([*found]):  # `x_before` and `x_after` share one docstring
        if re.sub("before|low", "", first) == re.sub("after|high", "", second):
            found[first] = found[first] or found[second]
    return found


@cache
def _registry():
    return load_plugins()


def _required(text, name):
    assert text, f"{name} needs a docstring or a help text, from which the manual describes it"
    return " ".join(text.split())


def _signed(name, value):
    return f"`{name}{public_names.parameters(getattr(value, '__func__', value))}`"


def _quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def _link(name):
    places = [place for place, names in EXPLAINED_IN.items() if name in names.split()]
    return "".join(f" [More]({place})" for place in places)


def _table(header, rows):
    def cell(text):
        parts = text.split("`")
        parts[::2] = [re.sub(r"([*<])", r"\\\1", part) for part in parts[::2]]
        return "`".join(parts).replace("|", r"\|")

    lines = [f"| {' | '.join(map(cell, row))} |" for row in (header, *rows)]
    print("", lines[0], "|---" * len(header) + "|", *lines[1:], "", sep="\n")


def write(*arguments):
    """Run cog on the pages that have generated tables, and return its exit status."""
    pages = [str(path) for path in PAGES.values() if "[[[cog" in path.read_text("utf-8")]
    prologue = "from tests.reference import *; from graphmill.jobs.spec import job"
    return Cog().main(["cog", "-U", "-P", "--verbosity=1", "-p", prologue, *arguments, *pages])


if __name__ == "__main__":
    sys.exit(write(*sys.argv[1:] or ["-r"]))
