"""Each use of onnx-ir's private parts does what the public, slower way does."""

import re
from pathlib import Path

import onnx_ir as ir
import pytest

from graphmill.engine.model import internals


def wide_graph(width):
    x, y = ir.val("x"), ir.val("y")
    node = ir.node("Concat", [x] * width)
    return x, y, node, ir.Graph([x, y], [], nodes=[node])


@pytest.mark.parametrize("width", [2, 100])
def test_replacing_and_detaching_inputs(width):
    x, y, node, _ = wide_graph(width)
    internals.replace_input(node, 1, y)
    internals.settle(node)
    assert node.inputs == (x, y, *[x] * (width - 2)) and list(y.uses()) == [(node, 1)]
    assert internals.use_count(x) == len(x.uses()) == width - 1
    internals.detach_inputs(node)
    assert not (node.inputs or x.uses() or y.uses())


def test_removing_a_node():
    *_, node, graph = wide_graph(1)
    internals.remove_node(node)
    assert node.graph is None and not list(graph)
    graph.append(node)
    assert list(graph) == [node]


def test_metadata_is_seen():
    plain, with_meta, with_props = (ir.val(name) for name in "abc")
    with_meta.meta["key"] = with_props.metadata_props["key"] = "value"
    assert [*map(internals.has_metadata, (plain, with_meta, with_props))] == [False, True, True]


def test_no_other_module_uses_them():
    private = re.compile(r"onnx_ir\._|\._(uses|metadata|metadata_props|add_usage|remove_usage)\b")
    root = Path(internals.__file__).parents[4]
    files = (file for part in ("engine", "plugins", "jobs") for file in (root / part).rglob("*.py"))
    assert [file.name for file in files if private.search(file.read_text())] == ["internals.py"]
