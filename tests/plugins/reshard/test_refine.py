import json
from itertools import permutations, product

import numpy as np
import pytest

from graphmill.plugins.reshard.layouts import Layout, LayoutError, Mesh
from graphmill.plugins.reshard.mindspore import from_mindspore, to_mindspore
from graphmill.plugins.reshard.planner import plan_transfer
from graphmill.plugins.reshard.refine import refine, reshaped, unify
from graphmill.plugins.reshard.simulate import check
from tests.plugins.reshard.pairs import holdings, outside_data, random_pairs


def maps(source, target):
    first, second = map(to_mindspore, unify(source, target))
    assert first["device_arrangement"] == second["device_arrangement"]
    assert first["tensor_shape"] == second["tensor_shape"]
    return {"from_map": first.pop("tensor_map"), "to_map": second["tensor_map"], **first}


def test_cuts_pass_between_tensor_and_mesh():
    mesh = Mesh.parse("x=2,y=4")
    source, target = unify(Layout.parse("2x6x8:x,_,y", mesh), Layout.parse("24x4:y,x", mesh))
    assert str(source.mesh) == "x=2,y.0=2,y.1=2"
    assert str(source) == "2x6x2x4:x,_,y.0,y.1"
    assert str(target) == "2x6x2x4:y.0,y.1,_,x"


@pytest.mark.parametrize(
    ("mesh", "source", "other_mesh", "target"),
    [
        ("x=8", "48x64:x,_", "x=8", "64x48:x,_"),
        ("x=2", "12:x", "x=2", "3x4"),
        ("x=2,y=3", "6x6:x,y", "a=3,b=2", "6x6:a,b"),
        ("x=2", "3x4:x,_", "x=2", "2x6:x,_"),
    ],
)
def test_not_expandable(mesh, source, other_mesh, target):
    pair = Layout.parse(source, Mesh.parse(mesh)), Layout.parse(target, Mesh.parse(other_mesh))
    assert unify(*pair) is None


def test_refining_moves_no_element():
    unified = views = 0
    for source, target in random_pairs(seed=1, count=1500):
        if pair := unify(source, target):
            unified += 1
            assert (pair[0].mesh, pair[0].shape) == (pair[1].mesh, pair[1].shape)
            assert list(map(holdings, pair)) == [holdings(source), holdings(target)]
        if view := reshaped(source, target.shape):
            views += 1
            assert holdings(view) == holdings(source)
            assert set(np.cumprod(target.shape)) <= {1, *np.cumprod(view.shape)}
    assert min(unified, views) > 900


def test_mindspore_maps_count_axes_from_the_right():
    described = {
        "device_arrangement": [2, 3, 2],
        "tensor_map": [[0, 2], -1, 1],
        "tensor_shape": [8, 5, 6],
    }
    layout = from_mindspore(**described)
    assert layout.tile(5) == (slice(4, 6), slice(0, 5), slice(4, 6))
    assert to_mindspore(layout) == described
    with pytest.raises(LayoutError, match="entry 1 is outside -1 to 0"):
        from_mindspore([2], [1], [4])
    with pytest.raises(LayoutError, match="partial sum"):
        to_mindspore(Layout.parse("4:sum=x", Mesh.parse("x=2")))


@pytest.mark.slow
def test_mindspore_cases():
    cases = json.loads(outside_data("unify_cases.json").read_text())
    for kind in ("exact", "valid", "operators", "no_common_shape"):
        for case in cases[kind]:
            source, target = from_mindspore(**case["from"]), from_mindspore(**case["to"])
            plan = plan_transfer(source, target)
            check(plan)
            assert plan.lower_bound == case["derived"]["lower_bound"]["sum"]
            if kind == "no_common_shape":
                assert unify(source, target) is None
                assert plan.received_elements == plan.lower_bound
            else:
                assert maps(source, target) == (case.get("expected") or case["derived"]["unified"])
    for case in cases["refine"]:
        by = case["refine_by"] if isinstance(case["refine_by"], dict) else {}
        layout = from_mindspore(**case["layout"])
        refined = refine(layout, by.get("tensor_shape", ()), by.get("device_arrangement", ()))
        assert to_mindspore(refined) == case["expected"]


def power_of_two_shapes(size):
    if size == 1:
        return [()]
    firsts = [2**k for k in range(1, size.bit_length())]
    return [(first, *rest) for first in firsts for rest in power_of_two_shapes(size // first)]


def every_layout(arrangement, elements):
    for shape in power_of_two_shapes(elements):
        entries = [*range(len(arrangement)), *[-1] * len(shape)]
        for tensor_map in sorted(set(permutations(entries, len(shape)))):
            if (layout := from_mindspore(arrangement, tensor_map, shape)).even:
                yield layout


@pytest.mark.parametrize("size", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_every_small_power_of_two_pair_unifies(size):
    sizes = [2**k for k in range(1, size.bit_length())]
    for devices, elements in product(sizes, sizes):
        for arrangement in power_of_two_shapes(devices):
            for pair in product(every_layout(arrangement, elements), repeat=2):
                assert list(map(holdings, unify(*pair))) == list(map(holdings, pair))
