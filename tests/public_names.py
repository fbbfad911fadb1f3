"""The public names. After a deliberate change: `python -m tests.public_names`."""

import inspect
import re
from importlib import import_module
from pathlib import Path

from graphmill.engine.passes.registry import HOOKS, Hooks

LISTED = Path(__file__).with_suffix(".txt")
MODULES = ("graphmill.engine", "graphmill.engine.testing", "graphmill.jobs")
OPAQUE = {"Pattern", "Rule", "Where"}
"""Types that plugins make and hand over, but do not look into."""
INNER = {
    "Registry": {"find", "metrics", "passes", "plugins", "shape_rules", "versions"}
    | {
        "commands",
        "owner_of_form",
        "gates",
        "operator_facts",
        "sample_readers",
        "stores",
        "targets",
    },
    "Shapes": {"forget"},
    "Job": {"settings", "terms"},
    "Override": {"settings"},
}
"""Members that other parts of Graphmill use, and that users may not."""


def members(kind):
    """The public fields, properties and methods of one of our classes."""
    if not inspect.isclass(kind) or "graphmill" not in kind.__module__ or kind.__name__ in OPAQUE:
        return {}
    found = {}
    for base in reversed([base for base in kind.__mro__ if "graphmill" in base.__module__]):
        found |= dict.fromkeys(inspect.get_annotations(base))
        found |= dict.fromkeys(re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(base)))
        found |= vars(base)
    hidden = {"model_config", "model_post_init", *INNER.get(kind.__name__, ())}
    return {name: found[name] for name in sorted(found) if name[0] != "_" and name not in hidden}


def public():
    """Each public name, as (module, name, object)."""
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            yield module.__name__, name, getattr(module, name)


def listing():
    lines = [f"hook {name}{parameters(getattr(Hooks, name))}" for name in HOOKS]
    for module, name, value in public():
        lines.append(f"{module}.{name}{parameters(value)}")
        lines += [f"    {member}{parameters(what)}" for member, what in members(value).items()]
    return "\n".join(lines) + "\n"


def parameters(function):
    if not inspect.isfunction(function):
        return ""
    signature = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature.parameters.items()
        if name != "self"
    ]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


if __name__ == "__main__":
    LISTED.write_text(listing())
