from types import SimpleNamespace

import pytest

from graphmill.engine import ZEROS, hookimpl, load_plugins, op, rule, variables
from graphmill.engine.testing import assert_conforms, trap_names

REGISTRY = load_plugins()


@pytest.mark.parametrize("name", trap_names())
def test_default_chain_survives(name):
    assert_conforms("fold", "patterns", traps=[name], registry=REGISTRY)


def test_raising_the_opset_survives():
    assert_conforms("fold", "patterns", registry=REGISTRY, opset=21)


def test_a_careless_rule_is_caught_by_the_traps_for_its_mistakes():
    (x,) = variables("x")

    @hookimpl
    def register_passes(registry):
        registry.rules("careless", [rule("drop-zero", op.Add(x, ZEROS), to=x)], "Wrong.")

    registry = load_plugins({"careless": SimpleNamespace(register_passes=register_passes)})
    with pytest.raises(AssertionError, match=r"(?s)broadcast_rank.*signed_zero"):
        assert_conforms("careless", registry=registry)
