"""deploy/local.sh against a real cluster, which the scheduler joins from outside as in Compose."""

import json
import re
import sys
import time
import urllib.parse
from pathlib import Path

import pytest

from graphmill.jobs.state.runs import last_runs
from tests.jobs.fleet import Fleet, install_faulty_plugin, wait_for
from tests.jobs.rig import Cluster, finish, require

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
_GET = """
import sys, urllib.request
try:
    sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1]).read())
except OSError:
    pass
"""


@pytest.fixture
def cluster(tmp_path):
    require("prometheus", "promtool", "prometheus-pushgateway")
    (tmp_path / "cluster").mkdir()
    cluster = Cluster(tmp_path / "cluster", install_faulty_plugin(tmp_path / "site"))
    yield cluster
    cluster.close()


class Stack:
    def __init__(self, host, fleet, address):
        self._host, self._fleet = host, fleet
        env = {"RAY_ADDRESS": address, "SCRAPE_INTERVAL": "1s", "DATA": str(fleet.folder / "data")}
        self.process = host.start(DEPLOY / "local.sh", self._job_file("0 0 29 2 *"), env=env)
        wait_for(lambda: re.search(r'"next_run": "', self.get(9464, "/healthz")))

    def _job_file(self, schedule):
        plans = {
            "match": "a.onnx",
            "chain": ["faulty", "fold", "layout", "reshard", "inplace"],
            "options": {"layout": {"devices": 2}, "inplace": {"dims": {"N": 8}}},
            "measure": True,
        }
        keys = {"name": "night", "schedule": schedule, "report": "report.json"}
        return self._fleet.job_file(**keys, overrides=[plans])

    def fire_soon(self):
        self._job_file(time.strftime("%S %M %H * * *", time.gmtime(time.time() + 2)))

    def get(self, port, path):
        assert self.process.poll() is None, self.process.err.read_text()
        assert "broke off" not in (log := self.process.err.read_text()), log
        time.sleep(0.2)  # polling must leave the cluster some CPU
        return self._host.run(sys.executable, "-IS", "-c", _GET, f"http://127.0.0.1:{port}{path}")

    def query(self, expression):
        text = self.get(9090, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        return json.loads(text)["data"]["result"] if text else []

    def values(self, expression, label):
        return {one["metric"][label]: float(one["value"][1]) for one in self.query(expression)}


def test_two_firings_as_prometheus_sees_them(cluster, tmp_path):
    fleet, host = Fleet(tmp_path), cluster.storage
    fleet.add("a")
    fleet.add("b", gated=True)
    fleet.write("bad.onnx")
    cluster.start_ray(cluster.workers[0])
    stack = Stack(host, fleet, f"ray://{cluster.head.ip}:10001")
    wait_for(lambda: stack.query("graphmill_jobs_total"))

    stack.fire_soon()
    wait_for(lambda: stack.query("graphmill_running_jobs == 1") and "b" in fleet.times_seen())
    fleet.open_gates()
    wait_for(lambda: stack.query('ALERTS{alertname="GraphmillNewFailures",fleet="night"}'))
    fleet.add("c")
    stack.fire_soon()
    wait_for(lambda: stack.query('graphmill_runs_total{result="finished"} == 2'))
    # The measured model runs as fast as its source, so noise decides whether it counts as slower.
    is_slower = bool(stack.query('graphmill_fleet_flagged_models{flag="slower"} > 0'))
    alerts = {"GraphmillModelSlower": 1.0} if is_slower else {}
    wait_for(lambda: stack.values('ALERTS{alertstate="firing"}', "alertname") == alerts)

    assert fleet.times_seen() == {"a": 1, "b": 1, "c": 1}
    second, _ = last_runs(f"{fleet.output}.graphmill")
    assert [model.name for model in second.models if model.attempts] == ["c.onnx"]
    jobs = stack.values("graphmill_jobs_total", "status")
    assert jobs == {"done": 3, "cached": 2, "failed": 2, "cancelled": 0}
    assert stack.values("graphmill_failures_total > 0", "cause") == {"bad_model": 2}
    assert stack.values("graphmill_verifications_total > 0", "result") == {"verified": 3}
    assert stack.values("graphmill_fleet_nodes", "stage") == {"before": 12, "after": 9}
    rows = {
        row["name"]: row for row in json.loads((tmp_path / "report.json").read_text())["models"]
    }
    assert [name for name, row in rows.items() if row["change"]] == ["c.onnx"]
    assert rows["a.onnx"]["latency_after_s"] > 0
    arenas = stack.values("graphmill_arena_bytes", "statistic")
    assert arenas["max"] == rows["a.onnx"]["arena_bytes"]

    (scrape := tmp_path / "scrape.prom").write_text(stack.get(9464, "/metrics"))
    host.run("sh", "-c", 'promtool check metrics < "$0"', scrape)
    for panel in json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            found = stack.query(target["expr"].replace("$fleet", ".+"))
            assert "increase(" not in target["expr"]  # which means nothing for pushed metrics
            assert [one for one in found if one["value"][1] != "NaN"], target["expr"]

    short_run = ("optimize", fleet.source / "c.onnx", "-o", tmp_path / "c.onnx")
    host.run("graphmill", *short_run, "--pushgateway", "127.0.0.1:9091")
    pushed = 'graphmill_jobs_total{job="graphmill",fleet="default"} > 0'
    assert wait_for(lambda: stack.values(pushed, "status")) == {"done": 1}

    stack.process.terminate()
    finish(stack.process)
    wait_for(lambda: not host.processes())
