"""Ray's own autoscaler, in both of its versions, on the provider that starts nodes locally."""

import os
import sys

import pytest

from tests.jobs.rig import Cluster, outcomes

pytestmark = pytest.mark.slow

# A busy machine is slow to start nodes, so the wait for the autoscaler is cut short only after
# the two models that fit have been published.
IMPATIENT = """
import pathlib, sys, threading, time
from graphmill.jobs.cli import main
from graphmill.jobs.executors import admission

def stop_waiting(output):
    while not all((output / name).exists() for name in ("small.onnx", "large.onnx")):
        time.sleep(0.2)
    admission._UNANSWERED_S = 1

threading.Thread(target=stop_waiting, args=[pathlib.Path(sys.argv.pop(1))], daemon=True).start()
main()
"""


@pytest.fixture
def cluster(tmp_path_factory, site):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), site)
    yield cluster
    cluster.close()


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_gets_a_larger_node_and_one_that_fits_none_blocks_nothing(cluster, fleet, version):
    fleet.add("small")
    fleet.add("large", data="weights")  # its size is known only once a small node has read it
    os.truncate(fleet.source / "weights", 300 << 20)
    for name in ("vast1", "vast2", "vast3"):
        os.truncate(fleet.add(name), 1 << 36)
    sizes = {"small": {"CPU": 2, "memory": 1 << 30}, "large": {"CPU": 1, "memory": 2 << 30}}
    cluster.start_autoscaler(version, **sizes)
    arguments = ("run", fleet.job_file(), "--json", f"--address={cluster.address}")
    driver = cluster.head.start(sys.executable, "-c", IMPATIENT, fleet.output, *arguments)

    models = outcomes(driver, status=1)
    assert [models[name]["status"] for name in ("small", "large")] == ["done", "done"]
    assert all("autoscaler does not provide" in models[f"vast{n}"]["error"] for n in (1, 2, 3))
    log = driver.err.read_text()
    waiting = "waiting up to 30m (max_wait) for a node with 1 CPU and about"
    assert f"{waiting} 0.5 GiB" in log
    # The autoscaler sometimes starts the larger node before the model's size is known.
    assert f"{waiting} 1.2 GiB" in log or "the cluster now has 3 CPU(s)" in log
    # The vast ones were first in the queue. With two nodes, either of the others may end first.
    assert "[1/5] small.onnx" in log or "[1/5] large.onnx" in log, log
