"""Whatever the quantize plugin makes can be sharded."""

import onnx
import pytest

from graphmill.engine import Settings
from graphmill.engine.build import optimize_file
from graphmill.plugins.layout.executor import open_ranks
from graphmill.plugins.layout.manifest import Manifest
from graphmill.plugins.quantize.layers import SHARED, STATIC, STORED, Form
from tests.plugins.layout import rig
from tests.plugins.quantize import models

FORMS = [STATIC, STORED, Form("rows"), Form("batch"), Form("blocks", 8, 32), Form("blocks", 4, 32)]


@pytest.mark.parametrize(
    "target", ["onnxruntime", pytest.param("standard", marks=pytest.mark.slow)]
)
def test_each_form_of_a_product_is_split(tmp_path, target):
    source = models.mlp(128)
    bench = models.workbench(source, tmp_path / "samples", models.normal(1, 8, 128), target)
    for form in (form for form in FORMS if target == "onnxruntime" or not form.block):
        model = models.with_forms(source, bench, [form, form])
        result = rig.shard(tmp_path, model, mesh="x=2", dims={"S": 1}, flops=1e6)
        assert (result.verification, result.passes[0].warnings) == ("verified", []), form
        weight_bytes = result.passes[0].details["weight_bytes"]
        assert max(Manifest.read(tmp_path / "m.sharded").weight_bytes) < 0.55 * weight_bytes, form


@pytest.mark.parametrize("head", [Form("rows"), Form("blocks", 8, 32)])
def test_a_tied_quantized_table_stays_a_constant_of_the_heads_stage(tmp_path, head):
    source = rig.build("""g (int64[1,S] ids, float[512,64] TABLE, float[64,64] W)
        => (float[1,S,512] logits) {
        e = Gather(TABLE, ids)
        m = MatMul(e, W)
        h = Tanh(m)
        t = Transpose(TABLE)
        logits = MatMul(h, t)
    }""")
    bench = models.workbench(source, tmp_path / "s", lambda r: {"ids": r.integers(0, 512, (1, 8))})
    forms = [SHARED if hasattr(layer, "head") else head for layer in bench.layers]
    model = models.with_forms(source, bench, forms)
    result = rig.shard(tmp_path, model, mesh="x=2", flops=1e6, dims={"S": 1})
    assert result.verification == "verified"
    ranks = open_ranks(tmp_path / "m.sharded")
    assert len(ranks[0].manifest.stages) > 1
    products = 0
    for path in (tmp_path / "m.sharded/rank0").glob("stage*.onnx"):
        graph = onnx.load(path).graph
        for node in (node for node in graph.node if node.op_type.startswith("MatMul")):
            assert node.input[1] in {tensor.name for tensor in graph.initializer}
            products += 1
    assert products == 2


@pytest.mark.slow
def test_one_command_quantizes_and_shards(tmp_path):
    onnx.save(models.mlp(256), tmp_path / "in.onnx")
    settings = Settings(
        goal="size",
        chain=("fold", "patterns", "quantize", "lower", "layout", "reshard"),
        options={"layout": {"mesh": "x=2", "dims": {"S": 1}}},
        verify=models.save_samples(tmp_path / "samples", models.normal(1, 32, 256)),
    )
    result = optimize_file(tmp_path / "in.onnx", tmp_path / "m.onnx", settings)
    assert result.verification == "approximate", result.error
    assert result.published in ("lossy", "lower")  # whichever measures faster
    assert max(Manifest.read(tmp_path / "m.sharded").weight_bytes) < 0.16 * result.bytes_before
