"""Tables of rule cases: each row is a rule, a graph, and what it becomes or None if it stays."""

import re

import pytest

from graphmill.engine import load_plugins
from graphmill.engine.testing import assert_rewrites, assert_unchanged

REGISTRY = load_plugins()


def spelled_out(head, body):
    """ONNX text, from a body in which constants may stand inline.

    `[1,2]` is a list of int64, `0.5` a float, `#2` an int64, and `float[2]{1,2}` any tensor.
    """
    constants = []

    def declare(match):
        text = match[0]
        if text.startswith("<"):
            return text
        if text.startswith("["):
            kind, values = f"int64[{len(text.split(','))}]", text[1:-1]
        elif text.endswith("}"):
            kind, values = text[:-1].split("{")
        else:
            kind, values = ("int64", text[1:]) if text.startswith("#") else ("float", text)
        constants.append(f"{kind} k{len(constants)} = {{{values}}}")
        return f"k{len(constants) - 1}"

    literal = r"<[^<>]*>|\w+(\[[\d,]*\])?\{[^{}]*\}|\[[-\d,]+\]|#-?\d+|-?\d+\.\d*(e-?\d+)?"
    body = re.sub(literal, declare, body)
    declared = f"<{', '.join(constants)}>" if constants else ""
    return f"g {head} {declared} {{ {body} }}"


def case(rule, head, before, after, **settings):
    return pytest.param(
        rule, head, before, after, settings, id=f"{rule}{'' if after else '-stays'}"
    )


def table_test(cases):
    @pytest.mark.parametrize(("rule", "head", "before", "after", "settings"), cases)
    def test(rule, head, before, after, settings):
        source = spelled_out(head, before)
        if after is None:
            assert_unchanged(rule, source, registry=REGISTRY, **settings)
        else:
            assert_rewrites(rule, source, spelled_out(head, after), registry=REGISTRY, **settings)

    return test
