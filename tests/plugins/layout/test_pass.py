"""The pass as users meet it: options in, verified files out."""

import json
import re
from itertools import permutations

import onnx
import pytest

from graphmill.engine import ConfigError, ModelError, hookimpl, load_plugins
from graphmill.plugins.layout import factors
from graphmill.plugins.layout.executor import Rank, open_ranks, run_ranks
from graphmill.plugins.layout.manifest import Manifest, MoveStep
from graphmill.plugins.layout.plan import Move, TileSizes, _axis_by_axis
from graphmill.plugins.reshard.layouts import Mesh
from tests.plugins.layout import rig

SIZES = ({"batch": 1, "length": 2}, {"batch": 3, "length": 5})
SHORT = {"batch": 1, "length": 4}
MLP = """g (float[batch,16] x, float[16,64] UP, float[64,16] DOWN) => (float[batch,16] y) {
    h = MatMul(x, UP)
    r = Relu(h)
    y = MatMul(r, DOWN)
}"""


def done(folder, model, **options):
    """The plan and the pass's report, once verification and the checker have agreed."""
    result = rig.shard(folder, model, **options)
    assert (result.status, result.verification) == ("done", "verified"), result
    for path in [folder / "m.onnx", *(folder / "m.sharded").glob("*/*.onnx")]:
        onnx.checker.check_model(path, full_check=True)
    return Manifest.read(folder / "m.sharded"), result.passes[0]


def splits(report):
    return {row["weight"]: row["split"] for row in report.details["largest_weights"]}


def collectives(plan):
    return [kind for step in plan.steps if isinstance(step, MoveStep) for kind in step.collectives]


@pytest.mark.parametrize("ranks", [2, 4])
def test_least_memory_finds_megatrons_plan(tmp_path, ranks):
    model = rig.transformer()
    plan, report = done(tmp_path, model, mesh=f"x={ranks}", dims=SHORT)
    assert collectives(plan) == ["all-reduce"] * 5  # two a layer, and the embedding's
    assert plan.traffic_bytes == 5 * 2 * (ranks - 1) * 4 * 32 * 4
    assert max(plan.weight_bytes) < 1.1 * report.details["weight_bytes"] / ranks
    assert report.metrics["layout_gap_ratio"] == 0
    rig.assert_runs(open_ranks(tmp_path / "m.sharded"), model, *SIZES)


def test_a_fused_weight_is_annotated_by_its_parts(tmp_path):
    done(tmp_path, rig.transformer(layers=1), mesh="x=2", dims=SHORT)
    saved = onnx.load(tmp_path / "m.onnx")
    assert (saved.ir_version, saved.configuration[0].num_devices) == (11, 2)
    specs = [s for n in saved.graph.node for c in n.device_configurations for s in c.sharding_spec]
    ((dim,),) = [spec.sharded_dim for spec in specs if spec.tensor_name == "QKV0"]
    assert dim.axis == 1
    assert [(part.dim_value, part.num_shards) for part in dim.simple_sharding] == [(3, 1), (32, 2)]


@pytest.mark.parametrize(("mesh", "budget"), [("x=2", "60%"), ("x=2,y=3", "35%")])
def test_least_time_keeps_to_the_budget(tmp_path, mesh, budget):
    plan, report = done(tmp_path, rig.transformer(layers=1), mesh=mesh, budget=budget, dims=SHORT)
    assert plan.objective == "time"
    limit = int(budget[:-1]) * report.details["weight_bytes"] / 100
    assert max(plan.weight_bytes) < plan.peak_bytes <= limit


def test_the_device_figures_decide_whether_splitting_pays(tmp_path):
    model, options = rig.build(MLP), {"mesh": "x=2", "objective": "time"}
    plan, report = done(tmp_path, model, **options)
    assert not collectives(plan) and splits(report)["UP"] == "no"
    plan, _ = done(tmp_path, model, flops=1e5, **options)
    assert collectives(plan)


@pytest.mark.parametrize("objective", ["time", "memory"])
def test_a_budget_that_cannot_be_met_says_what_would_do(tmp_path, objective):
    model, options = rig.build(MLP), {"mesh": "x=2", "objective": objective}
    result = rig.shard(tmp_path, model, budget="1KiB", **options)
    assert result.status == "failed" and not (tmp_path / "m.onnx").exists()
    enough = int(re.search(r"budget of 1024 bytes .* (\d+) would do", result.error)[1])
    assert done(tmp_path, model, budget=enough, **options)[0].peak_bytes <= enough
    assert rig.shard(tmp_path, model, budget=enough - 1, **options).status == "failed"


@pytest.mark.parametrize("budget", [None, "42%"])
def test_a_device_count_searches_the_meshes(tmp_path, budget):
    model = rig.build("g (float[1,6] x, float[6,10] W) => (float[1,10] y) { y = MatMul(x, W) }")
    assert done(tmp_path, model, devices=4, budget=budget)[0].mesh == "x=2,y=2"


@pytest.mark.parametrize("objective", ["time", "memory"])
def test_pins_and_bans_hold(tmp_path, objective):
    model, options = rig.build(MLP), {"mesh": "x=2", "objective": objective, "flops": 1e5}
    plan, report = done(tmp_path, model, pin="batch=x", **options)
    assert (plan.traffic_bytes, set(splits(report).values())) == (0, {"no"})
    assert [split.dim for split in plan.outputs["y"].placement.splits] == [0]
    _, report = done(tmp_path, model, pin={"U*:0": "x"}, **options)
    assert splits(report)["UP"] == "axis 0 on x"
    _, report = done(tmp_path, model, forbid="UP:1, UP:0", **options)
    assert splits(report) == {"UP": "no", "DOWN": "axis 1 on x"}


@pytest.mark.parametrize("objective", ["time", "memory"])
def test_the_batch_can_be_pinned_across_a_flattened_mask(tmp_path, objective):
    """TorchScript exports index the mask this way, which parts the batch into two pieces."""
    model = rig.build("""g (float[batch,4] x, float[batch,4] mask, int64[batch,4] at)
        => (float[batch,4] y) <int64[1] all = {-1}> {
        m = Abs(mask)
        flat = Reshape(m, all)
        picked = Gather(flat, at)
        y = Add(x, picked)
    }""")
    plan, _ = done(tmp_path, model, mesh="x=2", pin="batch=x", objective=objective)
    assert [split.dim for split in plan.outputs["y"].placement.splits] == [0]


def test_heads_are_split_though_the_leading_sizes_are_not_known_to_be_equal(tmp_path):
    model = rig.build("""g (float[batch,16] x, float[batch] like, float[16,64] W, float[2,32] H)
        => (float[batch,2,32] y) <int64[2] heads = {2, 32}> {
        h = MatMul(x, W)
        rows = Shape(like)
        more = Abs(rows)
        target = Concat<axis=0>(more, heads)
        apart = Reshape(h, target)
        y = Mul(apart, H)
    }""")
    plan, report = done(tmp_path, model, mesh="x=2")
    assert splits(report)["W"] == "axis 1 on x" and not collectives(plan)


@pytest.mark.parametrize(
    ("latency_s", "budget", "mesh", "warning"),
    [
        (1e-6, None, "x=4", None),
        (1.0, None, "x=1", "one device is predicted to be fastest"),
        (1.0, "60%", None, None),
    ],
)
def test_stated_figures_decide_how_many_devices_pay(tmp_path, latency_s, budget, mesh, warning):
    figures = {"flops": 1e5, "link_latency_s": latency_s}
    plan, report = done(tmp_path, rig.build(MLP), devices=4, max_axes=1, budget=budget, **figures)
    predicted_s, alone_s = (report.details[f"predicted{k}_s"] for k in ("", "_on_one_device"))
    assert plan.predicted_s == predicted_s
    assert alone_s == pytest.approx(2 * 2 * 16 * 64 / 1e5, rel=0.01)
    if budget:
        assert plan.grid.size > 1 and predicted_s > 2 * latency_s
        assert any("one device with enough memory" in text for text in report.warnings)
    else:
        assert plan.mesh == mesh and predicted_s <= alone_s
        assert [text.partition(":")[0] for text in report.warnings] == [warning] * bool(warning)


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ("bacth=x", "no dimension that may be split is 'bacth'; there are batch"),
        ("UP:1=x,DOWN:0=y", "pinned to two axes"),
        ("UP:0=y", "16 parts, too few for y"),
        ("UP:0=x,UP:1=x", "cannot all hold"),
    ],
)
def test_a_pin_that_cannot_hold_fails_the_model(tmp_path, pin, message):
    assert message in rig.shard(tmp_path, rig.build(MLP), mesh="x=2,y=32", pin=pin).error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either layout.mesh"),
        ({"mesh": "x=2", "devices": 2}, "either layout.mesh"),
        ({"mesh": "2x2"}, "write x=2,y=4"),
        ({"mesh": "x=2,y=2,z=2", "budget": "1GB"}, "2 mesh axes at most"),
        ({"mesh": "x=512"}, "256 devices"),
        ({"devices": 2, "budget": "lots"}, "such as 64MiB"),
        ({"devices": 2, "budget": "1,5GB"}, "such as 64MiB"),
        ({"devices": 2, "budget": "nan%"}, "such as 64MiB"),
        ({"devices": 2, "budget": 0}, "above zero"),
        ({"devices": 2, "pin": "batch"}, "NAME=AXIS"),
        ({"mesh": {"x": 2}, "pin": "batch=y"}, "the axes are x"),
    ],
)
def test_wrong_options_are_refused(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        rig.shard(tmp_path, rig.build(MLP), **options)


def test_an_operator_without_a_rule_is_replicated_until_a_plugin_gives_one(tmp_path):
    model = rig.build("""g (float[4,3,3] x, float[4,1,1] S) => (float[4] y) {
        h = Mul(x, S)
        y = Det(h)
    }""")
    plan, report = done(tmp_path, model, mesh="x=2")
    assert (report.details["replicated"], collectives(plan)) == ({"Det": 1}, ["all-gather"])

    class Plugin:
        @hookimpl
        def register_sharding_rules(self):
            return {"Det": factors("...__->...")}

    plan, report = done(tmp_path, model, mesh="x=2", plugins=load_plugins({"det": Plugin()}))
    assert (report.details["replicated"], collectives(plan)) == ({}, [])


def test_the_files_wait_for_reshard_and_are_the_same_every_time(tmp_path):
    model, options = rig.transformer(layers=1), {"mesh": "x=2", "budget": "60%", "dims": SHORT}
    assert rig.shard(tmp_path, model, chain=("layout",), **options).files == ["m.onnx"]

    def contents(source):
        files = rig.shard(tmp_path, source, **options).files
        return {name: (tmp_path / name).read_bytes() for name in files}

    first = contents(model)
    assert "m.sharded/plan.json" in first
    assert contents(model) == first
    assert contents(onnx.load(tmp_path / "m.onnx"))["m.onnx"] == first["m.onnx"]


def test_a_model_with_nothing_to_split_still_comes_through(tmp_path):
    model = rig.build("g (float[3] x) => (float[3] y) { y = Softmax(x) }")
    plan, report = done(tmp_path, model, devices=2, dims={"bacth": 2})
    assert not collectives(plan)
    assert "no bacth" in report.warnings[0] and "nothing is split along x" in report.warnings[1]


def test_a_pass_that_edits_after_layout_is_caught(tmp_path):
    def skip_relu(ctx):
        first, _, last = ctx.model.graph
        last.replace_input_with(0, first.outputs[0])

    class Plugin:
        @hookimpl
        def register_passes(self, registry):
            registry.transform("late", skip_relu, once=True)

    chain, plugins = ("layout", "late", "reshard"), load_plugins({"late": Plugin()})
    result = rig.shard(tmp_path, rig.build(MLP), chain, plugins, mesh="x=2")
    assert "late changed the graph that it planned for; put layout after it" in result.error


def quantized_chain(layers=8):
    """Each layer rounds its input coarsely, so that the least noise grows to a large difference."""
    weights = "".join(f", float[64,64] W{i}" for i in range(layers))
    body = "".join(
        f"q{i} = QuantizeLinear(x{i}, step, zero) d{i} = DequantizeLinear(q{i}, step, zero) "
        f"m{i} = MatMul(d{i}, W{i}) g{i} = Mul(m{i}, gain) x{i + 1} = Sin(g{i}) "
        for i in range(layers)
    )
    return rig.build(f"""g (float[256,64] x0 {weights}) => (float[256,64] x{layers})
        <float step = {{0.008}}, int8 zero = {{0}}, float gain = {{24}}> {{ {body} }}""")


def test_a_sensitive_model_is_verified_from_transfer_to_transfer(tmp_path, monkeypatch):
    model, options = quantized_chain(), {"mesh": "x=2", "pin": "W*[13579]:0=x"}
    done(tmp_path, model, **options)
    feeds = rig.feeds_for(model)
    (got,), (want,) = (
        outputs.values()
        for outputs in (
            run_ranks(open_ranks(tmp_path / "m.sharded"), feeds),
            rig.unsharded(model, feeds),
        )
    )
    assert abs(got - want).max() > 0.5  # so the outputs alone could prove nothing

    def wrong(self, *arguments):
        tile = yield from move(self, *arguments)
        return tile * 1.2 if (self.rank, arguments[0].tensor) == (0, "m7") else tile

    move = Rank._move
    monkeypatch.setattr(Rank, "_move", wrong)
    assert "the sharded model: value 'm7' differs" in rig.shard(tmp_path, model, **options).error


def test_verification_runs_the_stages(tmp_path):
    class Plugin:
        @hookimpl
        def register_sharding_rules(self):
            return {"Softmax": factors("...->...")}  # wrong: it needs its axis whole

    model = rig.build(MLP.replace("Relu", "Softmax"))
    result = rig.shard(tmp_path, model, mesh="x=2", plugins=load_plugins({"bad": Plugin()}))
    assert result.status == "failed" and "the sharded model" in result.error
    assert not (tmp_path / "m.sharded").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [(json.dumps({"version": 2}), "has version 2"), ('{"version": 1}', "mesh"), ("[", "damaged")],
)
def test_a_damaged_plan_is_named(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ModelError, match=f"plan.json .*{message}"):
        Manifest.read(tmp_path)


def test_the_quick_price_of_a_transfer_is_the_planners_on_one_axis():
    program, mesh = rig.program_for(rig.build(MLP), {"batch": 4}), Mesh.parse("x=4")
    op, scales = program.ops[0], TileSizes(program, mesh)
    (value,) = op.writes
    placements = [own.placements[value] for own in rig.all_strategies(program, mesh)[op]]
    assert len(placements) == 4
    for source, target in permutations(placements, 2):
        if not target.partial:
            move = Move(value, source, target)
            _, received = _axis_by_axis(move, mesh, scales.tile_bytes(value, source))
            assert received == max(scales.received_bytes(move))
