"""From Graphmill's wheel to a new plugin at work on a cluster, by the manual's own commands."""

import gzip
import json
import re
from base64 import b64decode

import onnx
import pytest

from graphmill.engine.testing import parse_model
from tests.engine.plugin_files import install, saying
from tests.installation import build_wheel, new_environment, shell
from tests.jobs.rig import Cluster, finish
from tests.manual import blocks_of

pytestmark = pytest.mark.slow

MODEL = "g (float[N, 5] x) => (float[N, 5] y) { p = Softmax(x)  y = Log(p) }"


def manual(words):
    return next(block for block in blocks_of("writing-plugins") if words in block.text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newcomer")
    build_wheel(folder)
    (folder / "srv/models").mkdir(parents=True)
    for name in "abc":
        onnx.save(parse_model(MODEL), folder / f"srv/models/{name}.onnx")
    return folder


@pytest.fixture(scope="module")
def cluster(folder):
    """Its nodes have Graphmill alone, but for the two versions of one installed plugin."""
    (folder / "cluster").mkdir()
    cluster = Cluster(folder / "cluster", "")
    try:
        cluster.env |= new_environment(folder / "nodes", next(folder.glob("graphmill-*.whl")))
        for host, version in zip((cluster.head, *cluster.workers), "112", strict=True):
            install(folder / version, "uneven", saying(version, "uneven"), version)
            host.env = {**cluster.env, "PYTHONPATH": str(folder / version)}
        cluster.start_ray()
        yield cluster
    finally:
        cluster.close()


def test_a_generated_plugin_runs_on_a_cluster_that_never_had_it(cluster, folder):
    author = new_environment(folder / "author", next(folder.glob("graphmill-*.whl")))
    assert "5 passed" in shell(manual("graphmill new-plugin").script, folder, author)
    assert "pass acme-audit" in shell("graphmill plugins", folder, author)
    assert "acme" not in cluster.head.run("graphmill", "plugins")

    job = manual("plugins: [")
    (folder / job.title).parent.mkdir()
    (folder / job.title).write_text(job.text.replace("/srv", f"{folder}/srv"))
    log = cluster.head.run("sh", "-ec", f"cd {folder}\n{manual('ray job submit').script}")

    assert "3 done; 3 of 3 verified" in log
    assert "(10.77.0.3) differs: plugin uneven 2 (the driver has 1)" in log
    (node,) = onnx.load(folder / "srv/optimized/a.onnx").graph.node
    assert node.op_type == "LogSoftmax"
    packed = re.findall(r"H4sI[\w+/=]+", (folder / "srv/report.html").read_text())
    assert b"acme-log-softmax" in b"".join(gzip.decompress(b64decode(part)) for part in packed)
    metrics = (folder / "srv/graphmill.prom").read_text()
    assert 'rewrites_total{fleet="optimized",pass="acme",rule="acme-log-softmax"} 3.0' in metrics
    assert 'graphmill_acme_denied_nodes{fleet="optimized",statistic="sum"} 0.0' in metrics


def test_nodes_that_differ_in_a_plugin_of_the_chain_get_no_work(cluster, folder):
    (folder / "trial.py").write_text(saying("trial"))
    job = folder / "uneven.yaml"
    job.write_text("sources: srv/models\noutput: uneven\nchain: uneven,say\nplugins: trial.py")

    driver = cluster.drive(job)
    models = json.loads(finish(driver))["models"]
    assert [[p["warnings"] for p in m["passes"]] for m in models] == [[["1"], ["trial"]]] * 3
    log = driver.err.read_text()
    assert log.index("(10.77.0.3) gets no work: plugin uneven 2") < log.index("a.onnx")

    install(folder / "3", "uneven", saying("3", "uneven"), "3")
    finish(driver := cluster.drive(job, env={"PYTHONPATH": str(folder / "3")}), status=2)
    assert "no node of the cluster can run this job: plugin uneven" in driver.err.read_text()


def test_a_plugin_file_may_lie_in_a_bucket(cluster, folder):
    cluster.start_s3()
    (folder / "shelf").mkdir()
    (folder / "shelf/far.py").write_text(saying("far"))
    cluster.copy(folder / "shelf", "s3://models/plugins")
    listing = ("graphmill", "plugins", "far", "--plugin")
    assert "pass say" in cluster.head.run(*listing, "s3://models/plugins/far.py")
    finish(absent := cluster.head.start(*listing, "s3://models/plugins/no.py"), status=2)
    assert "s3://models/plugins/no.py: not found" in absent.err.read_text()
