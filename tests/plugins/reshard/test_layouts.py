import pytest

from graphmill.plugins.reshard.layouts import Layout, LayoutError, Mesh
from tests.plugins.reshard.pairs import random_pairs

MESH = Mesh.parse("x=2,y=4")


def test_the_first_axis_on_a_dimension_is_outermost():
    assert Layout.parse("16x3:x+y,_", MESH).tile(1) == (slice(2, 4), slice(0, 3))
    assert Layout.parse("16x3:y+x,_", MESH).tile(1) == (slice(4, 6), slice(0, 3))


def test_uneven_blocks_are_balanced_and_nest():
    for size in range(40):
        coarse, fine = (Layout.parse(f"{size}:{axes}", MESH) for axes in ("x", "x+y"))
        blocks = [range(size)[fine.tile(device)[0]] for device in range(8)]
        assert [place for block in blocks for place in block] == list(range(size))
        assert max(map(len, blocks)) == fine.largest_tile <= min(map(len, blocks)) + 1
        for device, block in enumerate(blocks):
            assert set(block) <= set(range(size)[coarse.tile(device)[0]])


def test_text_round_trips():
    for layout, _ in random_pairs(seed=2, count=300):
        assert Layout.parse(str(layout), Mesh.parse(str(layout.mesh))) == layout


@pytest.mark.parametrize("text", [" 8 x 4 : x + y , _ \n", "8X4:x+y,_", "8\u00d74:x+y,_"])
def test_typed_forms(text):
    assert Layout.parse(text, Mesh.parse(" x = 2, y = 4 ")) == Layout.parse("8x4:x+y,_", MESH)


@pytest.mark.parametrize("text", ["", "8 4:x", "8x:x", "-8:x", "8.5:x", "8,4:x,y", "8:x:y"])
def test_unreadable_layouts(text):
    with pytest.raises(LayoutError, match="cannot read"):
        Layout.parse(text, MESH)
