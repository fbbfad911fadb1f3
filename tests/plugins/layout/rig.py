"""Small models, and running any plan for them in memory."""

import random
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import Context, Settings, load_plugins, open_session
from graphmill.engine.build import optimize_file
from graphmill.engine.model.save import to_proto
from graphmill.engine.testing import parse_model
from graphmill.plugins.layout.dimensions import find_dimensions
from graphmill.plugins.layout.executor import Rank, run_ranks
from graphmill.plugins.layout.files import sharded_files
from graphmill.plugins.layout.for_time import strategies_by_op
from graphmill.plugins.layout.manifest import FILE_NAME, Manifest, stage_file
from graphmill.plugins.layout.plan import LayoutPlan
from graphmill.plugins.layout.program import LayoutProgram
from graphmill.plugins.reshard.layouts import Mesh

registry = cache(load_plugins)


def outside_data(name):
    path = Path(__file__).parents[4] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{path} is not there")
    return path


def build(text, opset=18):
    """A model from ONNX text, in which inputs named in capitals become random weights."""
    model, rng = parse_model(text, opset), np.random.default_rng(0)
    for info in [info for info in model.graph.input if re.fullmatch(r"[A-Z][A-Z\d_]*", info.name)]:
        weight = _draw(info, {}, rng)
        if weight.dtype.kind == "f" and weight.ndim > 1:
            weight = (weight / np.sqrt(weight.shape[0])).astype(weight.dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, info.name))
        model.graph.input.remove(info)
    return model


def feeds_for(model, **dims):
    rng, defaults = np.random.default_rng(1), {tensor.name for tensor in model.graph.initializer}
    return {i.name: _draw(i, dims, rng) for i in model.graph.input if i.name not in defaults}


def _draw(info, dims, rng):
    kind = info.type.tensor_type
    shape = [
        dims.get(dim.dim_param, 3) if dim.dim_param else dim.dim_value for dim in kind.shape.dim
    ]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    if dtype.kind != "f":
        return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 5, shape)).astype(dtype)
    values = rng.normal(size=shape)
    return np.asarray(abs(values) + 0.5 if info.name.startswith("POS") else values, dtype)


def unsharded(model, feeds):
    session = open_session(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    )
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def assert_close(got, expected, tolerance=1e-5):
    assert list(got) == list(expected)
    for name, want in expected.items():
        assert (got[name].shape, got[name].dtype) == (want.shape, want.dtype), name
        largest = np.abs(want.astype(float)).max(initial=0)
        np.testing.assert_allclose(got[name], want, 0, tolerance * largest, err_msg=name)


def program_for(model, dims, equal_dims=("*",)):
    ctx = Context(ir.serde.deserialize_model(model), Settings(), registry())
    return LayoutProgram(ctx, dims, equal_dims)


def all_strategies(program, mesh):
    return strategies_by_op(program, mesh, find_dimensions(program), {})


def forced(program, mesh, strategies, held=None):
    """A plan that no solver chose. By default tensors stay as they are made."""
    made = {
        value: replace(strategy.placements[value], partial=())
        for op, strategy in strategies.items()
        for value in op.writes
    }
    return LayoutPlan(program, mesh, strategies, made | (held or {}), "time", 0.0)


def random_plan(model, mesh, seed, dims, equal_dims=("*",)):
    rng, program, mesh = random.Random(seed), program_for(model, dims, equal_dims), Mesh.parse(mesh)
    strategies = all_strategies(program, mesh)
    held = {
        value: replace(rng.choice(own).placements[value], partial=())
        for op, own in strategies.items()
        for value in op.writes
    }
    chosen = {op: rng.choice(own) for op, own in strategies.items()}
    return forced(program, mesh, chosen, held)


def ranks_for(plan):
    files = dict(sharded_files(plan, 10))
    manifest = Manifest.model_validate_json(files[FILE_NAME])

    def sessions(rank):
        return cache(
            lambda n: open_session(to_proto(files[stage_file(rank, n)]).SerializeToString())
        )

    return [Rank(manifest, rank, sessions(rank)) for rank in plan.mesh.devices]


def assert_runs(ranks, model, *sizes):
    for dims in sizes:
        feeds = feeds_for(model, **dims)
        assert_close(run_ranks(ranks, feeds), unsharded(model, feeds))


def shard(folder, model, chain=("layout", "reshard"), plugins=None, **options):
    """The result of the whole way through, verification included."""
    onnx.save(model, folder / "source.onnx")
    settings = Settings(chain=chain, options={"layout": options}, strict=True)
    return optimize_file(folder / "source.onnx", folder / "m.onnx", settings, plugins or registry())


def transformer(layers=2, hidden=32, heads=4, vocabulary=131):
    """A decoder with fused QKV, heads folded into the batch, and a tied embedding."""
    h, d = hidden, hidden // heads
    weights, body = "", ""
    for i in range(layers):
        weights += f""", float[{h}] G{i}, float[{h},{3 * h}] QKV{i}, float[{3 * h}] BIAS{i},
            float[{h},{h}] O{i}, float[{h},{4 * h}] UP{i}, float[{4 * h},{h}] DOWN{i}"""
        body += re.sub(
            r"#",
            str(i),
            f"""
            n# = LayerNormalization(x#, G#)
            p# = MatMul(n#, QKV#)
            qkv# = Add(p#, BIAS#)
            q#, k#, v# = Split<axis=2, num_outputs=3>(qkv#)
            qr# = Reshape(q#, apart) kr# = Reshape(k#, apart) vr# = Reshape(v#, apart)
            qt# = Transpose<perm=[0,2,1,3]>(qr#) kt# = Transpose<perm=[0,2,3,1]>(kr#)
            vt# = Transpose<perm=[0,2,1,3]>(vr#)
            s# = MatMul(qt#, kt#)
            shape# = Shape(s#)
            flat# = Flatten<axis=2>(s#)
            small# = Tanh(flat#)
            back# = Reshape(small#, shape#)
            a# = Softmax(back#)
            c# = MatMul(a#, vt#)
            ct# = Transpose<perm=[0,2,1,3]>(c#)
            cr# = Reshape(ct#, together)
            o# = MatMul(cr#, O#)
            r# = Add(x#, o#)
            m# = LayerNormalization(r#, G#)
            u# = MatMul(m#, UP#)
            g# = Relu(u#)
            w# = MatMul(g#, DOWN#)
            x{i + 1} = Add(r#, w#)""",
        )
    return build(f"""g (int64[batch,length] ids, float[{vocabulary},{h}] TABLE {weights})
        => (float[batch,length,{vocabulary}] logits)
        <int64[4] apart = {{0,0,{heads},{d}}}, int64[3] together = {{0,0,{h}}}> {{
            x0 = Gather(TABLE, ids)
            {body}
            head = Transpose(TABLE)
            logits = MatMul(x{layers}, head)
        }}""")
