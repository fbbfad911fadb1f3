"""Sharded models on Ray actors, and the whole chain on a real cluster and a real S3 server."""

import json
import shutil
import sys

import numpy as np
import pytest

from tests.jobs.fleet import wait_for
from tests.jobs.rig import Cluster, finish, outcomes
from tests.plugins.layout import rig
from tests.plugins.layout.hub import download

CHAIN = "fold,patterns,layout,reshard,inplace"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A folder with a sharded model and its inputs, and the outputs to expect."""
    folder, model = tmp_path_factory.mktemp("small"), rig.transformer(layers=1)
    assert rig.shard(folder, model, mesh="x=2").status == "done"
    feeds = rig.feeds_for(model)
    np.savez(folder / "in.npz", **feeds)
    return folder, rig.unsharded(model, feeds)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, site):
    """Its two workers have one CPU each, so two ranks must be on different nodes."""
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), site)
    try:
        cluster.start_ray()
        yield cluster
    finally:
        cluster.close()


@pytest.mark.slow
def test_the_command_starts_its_own_ray(cluster, small, tmp_path):
    folder, expected = small
    command = ["graphmill", "run-sharded", folder / "m.sharded", "--inputs", folder / "in.npz"]
    cluster.storage.run(*command, "-o", tmp_path / "out.npz")
    rig.assert_close(dict(np.load(tmp_path / "out.npz")), expected)


FAULTS = """
import sys, numpy as np, pytest
from graphmill.engine import ConfigError, ModelError
from graphmill.jobs.executors.ray.session import ray_session
from graphmill.jobs.sharded import open_sharded
folder, address, output = sys.argv[1:]
feeds = dict(np.load(folder + "/in.npz"))
with ray_session(address):
    with pytest.raises(ConfigError, match="2 processes .* the cluster has CPUs for 0"):
        open_sharded(folder + "/m.sharded", threads=2).__enter__()
    with open_sharded(folder + "/m.sharded", timeout_s=120) as model:
        with pytest.raises(ModelError, match="rank .: .*out of data bounds"):
            model.run({"ids": feeds["ids"] + 1000})
        np.savez(output, **model.run(feeds))
        print("running", flush=True)
        with pytest.raises(ConnectionError, match="rank . was lost"):
            while True:  # until the test kills a rank
                model.run(feeds)
"""


@pytest.mark.slow
@pytest.mark.parametrize("address", ["10.77.0.1:6379", "ray://10.77.0.1:10001"])
def test_ranks_on_two_hosts_outlive_a_bad_input_and_report_a_killed_peer(
    cluster, small, tmp_path, address
):
    folder, expected = small
    caller = cluster.head.start(sys.executable, "-c", FAULTS, folder, address, tmp_path / "out.npz")
    wait_for(lambda: "running" in caller.out.read_text() or caller.poll() is not None, 120)
    assert caller.poll() is None, caller.err.read_text()
    (_,), (second,) = (host.processes("ray::_Actor") for host in cluster.workers)
    second.kill()
    finish(caller)
    rig.assert_close(dict(np.load(tmp_path / "out.npz")), expected)


@pytest.mark.slow
def test_one_job_takes_real_models_through_the_whole_chain_to_s3(cluster, tmp_path):
    names, source, back = ("minilm", "minilm_int8", "piper"), tmp_path / "in", tmp_path / "back"
    source.mkdir()
    for name in names:
        shutil.copyfile(download(name), source / f"{name}.onnx")
    cluster.start_s3()
    cluster.copy(source, "s3://fleet/in")  # which makes the bucket
    job = cluster.head.start(
        *("graphmill", "optimize", "s3://fleet/in", "-o", "s3://fleet/chain", "--chain", CHAIN),
        *("--set", "layout.devices=2", "--strict", "--json", "--address", cluster.address),
    )
    models = outcomes(job)
    assert {n: (m["status"], m["verification"]) for n, m in models.items()} == dict.fromkeys(
        names, ("done", "verified")
    )
    cluster.copy("s3://fleet/chain", back)
    for name in names:
        assert json.loads((back / f"{name}.memory.json").read_text())["arena_bytes"] > 0
        plan = json.loads((back / f"{name}.sharded/plan.json").read_text())
        assert max(plan["weight_bytes"]) < 0.6 * (back / f"{name}.onnx").stat().st_size

    ids = np.random.default_rng(0).integers(1000, 30000, (2, 9))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    np.savez(tmp_path / "in.npz", **feeds)
    cluster.head.run(
        *("graphmill", "run-sharded", back / "minilm.sharded", "--address", cluster.address),
        *("--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"),
    )
    expected = rig.unsharded(source / "minilm.onnx", feeds)
    rig.assert_close(dict(np.load(tmp_path / "out.npz")), expected, 1e-4)
