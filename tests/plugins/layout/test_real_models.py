import numpy as np
import onnx
import pytest

from graphmill.plugins.layout.executor import open_ranks, run_ranks
from tests.plugins.layout import rig
from tests.plugins.layout.hub import download

pytestmark = pytest.mark.slow


def test_minilm_within_its_share_of_the_weights_moves_no_more_than_megatron(tmp_path):
    path, ranks, layers, length, hidden = download("minilm"), 4, 6, 128, 384
    chain = ("fold", "patterns", "layout", "reshard")
    result = rig.shard(
        tmp_path, onnx.load(path), chain, mesh=f"x={ranks}", budget=f"{110 / ranks}%"
    )
    assert (result.status, result.verification) == ("done", "verified")
    loaded = open_ranks(tmp_path / "m.sharded")
    for shape in ((3, 7), (1, length)):
        ids = np.random.default_rng(0).integers(1000, 30000, shape)
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        rig.assert_close(run_ranks(loaded, feeds), rig.unsharded(path, feeds), 1e-4)
    received = sum(rank.received_bytes for rank in loaded)
    assert received == loaded[0].manifest.traffic_bytes
    all_reduce = 2 * (ranks - 1) * length * hidden * 4
    assert received <= (2 * layers + 1) * all_reduce  # Megatron has one for the embedding
