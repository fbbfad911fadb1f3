import json
import random
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import Context, ModelError, Settings, hookimpl, load_plugins, walk
from graphmill.engine.build import optimize_file
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.testing import parse_model
from graphmill.plugins.reshard import Sharded
from graphmill.plugins.reshard.annotations import SUMS_KEY, annotate
from graphmill.plugins.reshard.layouts import Layout, Mesh
from tests.plugins.reshard.pairs import holdings, random_layout, regrouped

TWO_STEPS = "g (float[8,8] x) => (float[8,8] y) { t = Relu(x) y = Neg(t) }"


def annotated(text, mesh, **layouts):
    """Each keyword is a node's output; it gives the layouts of that node's tensors."""
    proto = parse_model(text)
    proto.ir_version = 11
    model = ir.serde.deserialize_model(proto)
    mesh = Mesh.parse(mesh)
    configuration = model.add_device_configuration("mesh", num_devices=mesh.size)
    for node in walk(model.graph):
        node.name = node.outputs[0].name
        if stated := layouts.get(node.name):
            values = {value.name: value for value in (*node.inputs, *node.outputs)}
            parsed = {values[name]: Layout.parse(str(it), mesh) for name, it in stated.items()}
            annotate(node, configuration, parsed)
    return ir.serde.serialize_model(model)


def run(proto, registry=None, chain=("reshard",), **options):
    settings = Settings(chain=chain, strict=True, options={"reshard": options})
    outcome = run_chain(
        lambda: ir.serde.deserialize_model(proto), settings, registry or load_plugins()
    )
    document = json.loads(outcome.context._files.get(".reshard.json", "{}"))
    return document.get("configurations", [None])[0], outcome.reports[-1]


def moves(found):
    return [
        (move["tensor"], [step["kind"] for step in move["steps"]], move["readers"])
        for move in found["transfers"]
    ]


def test_readers_that_agree_share_one_transfer():
    text = "g (float[8,8] x) => (a, b, c) { t = Relu(x) a = Neg(t) b = Abs(t) c = Exp(t) }"
    rows, columns = "8x8:x,_", "8x8:_,x"
    found, report = run(
        annotated(
            text,
            "x=4",
            t={"x": rows, "t": rows},
            a={"t": columns, "a": columns},
            b={"t": columns, "b": columns},
            c={"t": rows, "c": rows},
        )
    )
    assert moves(found) == [("t", ["all-to-all"], ["a", "b"])]
    assert report.metrics == {"reshard_received_bytes": 48 * 4}
    assert not report.warnings


def test_layouts_are_carried_through_every_reshaping_operator():
    text = """g (float[N,6,8] x) => (y) <int64[4] s = {0, 6, 4, 2}, int64[1] one = {1}> {
        t = Relu(x)
        r = Reshape(t, s)
        p = Transpose<perm = [2, 0, 1, 3]>(r)
        u = Unsqueeze(p, one)
        q = Squeeze(u, one)
        f = Flatten<axis = 2>(q)
        size = Shape(f)
        y = Neg(f)
    }"""
    model = annotated(text, "x=2", t={"t": "3x6x8:_,_,x"}, y={"f": "12x12:x,_", "y": "12x12:x,_"})
    for spec in model.graph.node[-1].device_configurations[0].sharding_spec:
        spec.sharded_dim[0].simple_sharding[0].ClearField("dim_value")
    found, _ = run(model, dims={"N": 3})
    assert moves(found) == []
    assert [entry["layout"] for entry in found["carried"].values()] == [
        "3x6x4x2:_,_,d0,_",
        "4x3x6x2:d0,_,_,_",
        "4x1x3x6x2:d0,_,_,_,_",
        "4x3x6x2:d0,_,_,_",
        "12x12:d0,_",
    ]


def test_carried_layouts_hold_the_elements_that_numpy_says():
    rng = random.Random(0)
    registry, untouched = load_plugins(), 0
    for _ in range(120):
        mesh = Mesh.parse(rng.choice(["x=2,y=2", "x=4", "x=2,y=3"]))
        shape = tuple(rng.choice([1, 3, 4, 6, 8]) for _ in range(3))
        layout = random_layout(rng, mesh, shape, even=rng.random() < 0.7)
        middle = list(regrouped(rng, shape))
        order = rng.sample(range(len(middle)), len(middle))
        text = f"""g (float{list(shape)} x) => (y) {{
            s = Constant<value_ints = {middle}>()
            t = Relu(x) r = Reshape(t, s) y = Transpose<perm = {order}>(r)
        }}"""
        found, _ = run(annotated(text, str(mesh), t={"t": layout}), registry)
        if not layout.split_axes:
            continue
        before = layout
        if found["transfers"]:
            (move,) = found["transfers"]
            before = Layout.parse(move["to"], Mesh.parse(move["to_mesh"]))
        untouched += before is layout
        after = Layout.parse(
            found["carried"]["y"]["layout"], Mesh.parse(found["carried"]["y"]["mesh"])
        )
        numbers = np.arange(layout.elements).reshape(middle).transpose(order).ravel()
        for device, (_, places) in holdings(after).items():
            assert sorted(numbers[places]) == holdings(before)[device][1]
    assert untouched > 50


@pytest.mark.parametrize(("wanted", "kinds"), [("64x48:x,_", []), ("64x48:_,x", [["all-to-all"]])])
def test_an_annotated_reshape_is_a_transfer_across_it(wanted, kinds):
    text = "g (float[48,64] x) => (y) <int64[2] s = {64, 48}> { y = Reshape(x, s) }"
    found, _ = run(annotated(text, "x=8", y={"x": "48x64:x,_", "y": wanted}))
    assert [move[1] for move in moves(found)] == kinds


def test_partial_sums_are_finished_for_readers_and_outputs():
    text = "g (float[8,8] x) => (t, y) { t = MatMul(x, x) y = Relu(t) }"
    model = annotated(text, "x=2,y=2", t={"t": "8x8:y,_:sum=x"}, y={"t": "8x8:y,x", "y": "8x8:y,x"})
    found, _ = run(model)
    assert moves(found) == [("t", ["reduce-scatter"], ["y"]), ("t", ["all-reduce"], [])]


def test_nodes_without_annotations_run_whole_also_in_subgraphs():
    text = """g (float[8,8] x, bool c) => (y) {
        t = Relu(x)
        y = If(c) <then_branch = a () => (float[8,8] n) { n = Neg(t) },
                   else_branch = b () => (float[8,8] i) { i = Identity(t) }>
    }"""
    found, _ = run(annotated(text, "x=2", t={"t": "8x8:x,_"}))
    assert moves(found) == [("t", ["all-gather"], ["n"]), ("i", ["all-gather"], ["y"])]


def test_stages_on_different_devices_exchange_directly():
    model = annotated(TWO_STEPS, "x=2", t={"t": "8x8:x,_"}, y={"t": "8x8:x,_", "y": "8x8"})
    model.configuration[0].num_devices = 4
    model.graph.node[1].device_configurations[0].sharding_spec[0].device[:] = [2, 3]
    found, _ = run(model)
    assert found["transfers"][0]["received_per_device"] == [0, 0, 32, 32]


def test_unknown_sizes_are_assumed_or_reported():
    text = "g (float[N,8] x) => (y, z) { t = Relu(x) y = Neg(t) n = NonZero(x) z = Neg(n) }"
    model = annotated(text, "x=2", t={"t": "2x8:_,x"}, n={"n": "2x5:x,_"})
    found, report = run(model)
    assert (found["dims"], found["received_elements"]) == ({"N": 2}, 16)
    assert found["unplanned"] == {"n": "its size is unknown"}
    assert ["reshard.dims" in report.warnings[0], "'n'" in report.warnings[1]] == [True, True]
    assert run(model, dims={"N": 10})[0]["received_elements"] == 80


FAULTS = {
    "declared twice": lambda at: at.model.configuration.append(at.devices),
    "num_devices is 0": lambda at: setattr(at.devices, "num_devices", 0),
    "names 1 devices": lambda at: at.devices.device.append("cpu"),
    "no device configuration 'other'": lambda at: setattr(at.entry, "configuration_id", "other"),
    "stage -1": lambda at: setattr(at.entry, "pipeline_stage", -1),
    "'x2', not one of its tensors": lambda at: setattr(at.spec, "tensor_name", "x2"),
    "shards 't' twice": lambda at: at.entry.sharding_spec.append(at.spec),
    "node 't', tensor 't': axis 5": lambda at: setattr(at.spec.sharded_dim[0], "axis", 5),
    "not of version 1": lambda at: at.node.metadata_props.add(key=SUMS_KEY, value="[]"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_nonsense_fails_the_model(fault):
    model = annotated(TWO_STEPS, "x=2", t={"t": "8x8:x,_"})
    at = SimpleNamespace(model=model, devices=model.configuration[0], node=model.graph.node[0])
    at.entry = at.node.device_configurations[0]
    at.spec = at.entry.sharding_spec[0]
    FAULTS[fault](at)
    with pytest.raises(ModelError, match=f"^reshard: .*{fault}"):
        run(model)


def test_a_model_without_annotations_gets_a_warning():
    found, report = run(parse_model(TWO_STEPS))
    assert found is None
    assert "no multi-device annotations" in report.warnings[0]


def test_an_earlier_pass_hands_over_its_sizes_and_is_called_back():
    seen = []

    def earlier(ctx: Context) -> object:
        return Sharded({"N": 6}, lambda ctx: seen.extend(ctx._files))

    class Plugin:
        @hookimpl
        def register_passes(self, registry):
            registry.analysis("earlier", earlier)

    model = annotated(TWO_STEPS.replace("8,8", "N,8"), "x=2", t={"t": "6x8:_,x"})
    found, _ = run(model, load_plugins({"earlier": Plugin()}), ("earlier", "reshard"))
    assert (found["received_elements"], seen) == (48, [".reshard.json"])


def test_the_plan_is_published_and_the_annotations_are_kept(tmp_path):
    model = annotated(TWO_STEPS, "x=2", t={"t": "8x8:x,_"})
    onnx.save(model, tmp_path / "in.onnx")
    result = optimize_file(tmp_path / "in.onnx", tmp_path / "out.onnx", Settings(chain=["reshard"]))
    assert (result.status, result.files) == ("done", ["out.reshard.json", "out.onnx"])
    saved = onnx.load(tmp_path / "out.onnx")
    assert saved.graph.node[0].device_configurations == model.graph.node[0].device_configurations
