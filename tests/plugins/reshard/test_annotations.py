import onnx_ir as ir
import pytest

from graphmill.plugins.reshard.annotations import Irregular, from_spec, to_spec
from graphmill.plugins.reshard.layouts import Layout, LayoutError, Mesh
from tests.plugins.reshard.pairs import holdings, random_pairs


def spec(devices, *dims, groups=()):
    """Each of `dims` is an axis and then the (size, shards) of its parts."""
    sharded = [
        ir.ShardedDim(
            axis,
            tuple(
                ir.SimpleShardedDim(size if isinstance(size, int) else ir.SymbolicDim(size), shards)
                for size, shards in parts
            ),
        )
        for axis, *parts in dims
    ]
    entries = tuple(ir.IndexToDeviceGroupMapEntry(key, group) for key, group in groups)
    return ir.ShardingSpec(None, tuple(devices), entries, tuple(sharded))


def test_layouts_survive_the_round_trip():
    for pair in random_pairs(seed=5, count=600):
        for layout in pair:
            mesh = layout.mesh
            written = to_spec(layout, ir.Value(name="t"))
            read = from_spec(written, layout.shape, mesh.size, addends=mesh.count(layout.partial))
            assert holdings(read) == holdings(layout)
            assert mesh != Mesh(mesh.axes) or read.mesh == Mesh(read.mesh.axes)


def test_copies_become_device_groups_and_names_stay():
    value = ir.Value(name="t", shape=ir.Shape(["batch", 8]))
    written = to_spec(Layout.parse("4x8:y,_", Mesh.parse("x=2,y=2")), value)
    assert written.device == (-1, -2)
    assert [group.value for group in written.index_to_device_group_map] == [(0, 2), (1, 3)]
    assert written.sharded_dims == spec([], (0, ("batch", 2))).sharded_dims


def test_fused_dimensions_are_a_finer_view():
    layout = Layout.parse("5x3x8:_,_,d0", Mesh.parse("d0=2"))
    written = to_spec(layout, ir.Value(name="t"), [["n"], [3, 8]])
    assert written.sharded_dims == spec([], (1, (3, 1), (8, 2))).sharded_dims
    assert from_spec(written, [5, 24], 2) == layout
    tokens = spec([0, 1], (0, ("batch", 1), ("seq", 2)))
    assert str(from_spec(tokens, [12], 2, {"batch": 3})) == "3x4:_,d0"


def test_shards_follow_the_listed_order_of_dimensions_and_devices():
    layout = from_spec(spec([3, 1, 0, 2], (-1, (4, 2)), (0, (2, 2))), [2, 4], 6)
    assert holdings(layout) == {3: (0, [0, 1]), 1: (0, [4, 5]), 0: (0, [2, 3]), 2: (0, [6, 7])}


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (spec([0, 1], (2, (8, 2))), "axis 2 is outside a tensor of rank 2"),
        (spec([0, 1, 2, 3], (1, (8, 2)), (-1, (8, 2))), "sharded twice"),
        (spec([0], (0, (8, 0))), "at least 1"),
        (spec([0], (0,)), "at least 1"),
        (spec([0, 1], (0, (6, 2))), "has size 8, not 6"),
        (spec([0, 1], (0, (3, 1), (None, 2))), r"has size 8, not 3 x \?"),
        (spec([0, 1], (0, (-2, 1), (-4, 2))), "cannot have size -4"),
        (spec([0, 1, 2], (0, (8, 2))), "2 shards but lists 3"),
        (spec([], (0, (8, 2**40))), "more shards than"),
        (spec([0, 4], (0, (8, 2))), "4 is neither"),
        (spec([0, -1], (0, (8, 2))), "-1 is neither"),
        (spec([-1], groups=[(-1, ())]), "empty"),
    ],
)
def test_nonsense_is_refused(annotation, message):
    with pytest.raises(LayoutError, match=message) as caught:
        from_spec(annotation, [8, 8], 4)
    assert not isinstance(caught.value, Irregular)


@pytest.mark.parametrize(
    "annotation",
    [
        spec([0, 1, 0, 1], (0, (8, 4))),
        spec([0, -1], (0, (8, 2)), groups=[(-1, (1, 2))]),
        spec([0, 1], (0, (None, 1), (None, 2))),
    ],
)
def test_legal_annotations_that_fit_no_mesh(annotation):
    with pytest.raises(Irregular):
        from_spec(annotation, [8, 8], 4)
