import json

import pytest
from click.testing import CliRunner

from graphmill.jobs.cli import main


def reshard(mesh, source, target, *flags):
    arguments = ["reshard", "--mesh", mesh, "--from", source, "--to", target, *flags]
    return CliRunner().invoke(main, arguments)


def test_json():
    result = reshard("x=2,y=4", "8x12x64:y,_,x", "96x64:x+y,_", "--json", "--simulate")
    document = json.loads(result.stdout)
    assert [step["kind"] for step in document["steps"]] == ["all-to-all", "permute"]
    assert (document["received_elements"], document["lower_bound_elements"]) == (7680, 5376)
    assert document["unified"]["to"] == "2x2x2x12x64:x,y.0,y.1,_,_"


def test_rows_that_are_already_in_place():
    text = reshard("x=8", "48x64:x,_", "64x48:x,_").stdout
    assert "not expandable" in text
    assert "Nothing moves" in text


def test_another_arrangement():
    text = reshard("x=2,y=3", "6x6:x,y", "6x6:a,b", "--to-mesh", "a=3,b=2").stdout
    assert "1. exchange of the missing pieces: 24 elements" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x=2,x=2", "4:x", "4"], "--mesh: the mesh names axis x twice"),
        (["x=0", "4:x", "4"], "needs at least 1"),
        (["2x4", "4:x", "4"], "write x=2,y=4"),
        (["x=99999999999", "4:x", "4"], "limit of 4096 devices"),
        (["x=2", "4:z", "4"], "--from: mesh x=2 has no axis 'z'"),
        (["x=2", "4", "2x2:x,x"], "--to: axis x is used twice"),
        (["x=2", "4x4:x", "16"], "has 2 dimensions but the layout describes 1"),
        (["x=2", "4:x", "6:x"], "4 elements and the target 6"),
        (["x=2", "4:x", "4:sum=x"], "not start one"),
        (["x=2", "4:x", "4:y", "--to-mesh", "y=4"], "must have the same devices"),
        (["x=2", "9999999999x9999999999", "4"], "limit of 2^62"),
        (["x=2", "99999x99999:x,_", "99999x99999", "--simulate"], "simulator's limits"),
    ],
)
def test_nonsense_is_explained_in_one_line(arguments, message):
    result = reshard(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
