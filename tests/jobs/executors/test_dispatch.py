"""The dispatcher's waits and limits, on a local executor whose nodes the test decides."""

import os
import threading
import time
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

from graphmill.jobs import Observer, load_job, run
from graphmill.jobs.executors import admission, choice, dispatch, machine
from graphmill.jobs.executors.base import Needs, Node
from graphmill.jobs.executors.local import LocalExecutor
from graphmill.jobs.planning.plan import make_plan
from graphmill.jobs.planning.snapshot import Snapshot
from graphmill.jobs.state import claim
from graphmill.jobs.state.queue import Queue
from graphmill.jobs.stores import Folder
from tests.jobs.fleet import files_in

SMALL, LARGE = Node("small", 1, 1 << 30), Node("large", 2, 8 << 30)


class Cluster(LocalExecutor):
    """Holds a task back until one of `members` fits it, and for as long as it `is_busy`."""

    def __init__(self):
        super().__init__(cpus=2)
        self.members, self.state, self.is_busy, self.held = [], "none", False, {}

    def nodes(self):
        return self.members

    def autoscaler(self):
        return self.state

    def submit(self, assignment, needs, at_once=False):
        self.held[assignment.task.name] = (assignment, needs)

    def collect(self, timeout_s):
        for name, (_, needs) in [*self.held.items()]:
            if not self.is_busy and any(node.fits(needs) for node in self.members):
                super().submit(self.held.pop(name)[0], Needs())
        return super().collect(0.01)

    def cancel(self, name):
        self.held.pop(name, None)
        super().cancel(name)


class Log(Observer):
    """Keeps notes and results in order, and calls `then[TEXT]` when a line holds that text."""

    def __init__(self):
        self.lines, self.then = [], {}

    def noted(self, message):
        self.lines.append(message)
        for text in [text for text in self.then if text in message]:
            self.then.pop(text)()

    def finished(self, result):
        self.noted(f"{result.name} {result.cause or result.status}")

    @property
    def results(self):
        return [line for line in self.lines if ".onnx" in line]


@pytest.fixture
def cluster(local_executor, monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr(choice, "LocalExecutor", lambda *_: cluster)
    monkeypatch.setattr(dispatch, "_TICK_S", 0.02)
    return cluster


@pytest.fixture
def log():
    return Log()


def needs_two_cpus(*patterns):
    return [{"match": patterns, "threads": 2, "priority": 1}]


def test_models_that_wait_for_a_larger_node_hold_up_no_others(cluster, fleet, log):
    for name in ("big1", "big2", "big3", "big4", "small"):
        fleet.add(name)
    cluster.state = "launching"
    log.then["node with 1 CPU"] = lambda: cluster.members.append(SMALL)
    log.then["small.onnx done"] = lambda: cluster.members.append(LARGE)
    run(fleet.job_file(overrides=needs_two_cpus("big*")), observers=[log])
    assert log.results[0] == "small.onnx done"
    fleet.assert_published("big1", "big2", "big3", "big4", "small")


@pytest.mark.parametrize(
    ("state", "reason"),
    [("none", "no node has ("), ("idle", "does not provide"), ("launching", "none joined in 0.3s")],
)
def test_a_model_that_no_node_will_fit_fails_and_says_why(
    cluster, fleet, monkeypatch, state, reason
):
    monkeypatch.setattr(admission, "_UNANSWERED_S", 0.1)
    # The same short max_wait would also limit how long the small model may take to start.
    monkeypatch.setattr(dispatch.Dispatcher, "_limit_wait_for_cpus", lambda self: None)
    for name in ("big1", "big2", "big3", "small"):
        fleet.add(name)
    cluster.members, cluster.state = [SMALL], state
    job = fleet.job_file(overrides=needs_two_cpus("big*"), max_wait=0.3)
    *big, small = run(job).models
    assert small.status == "done"
    assert all(model.cause == "too_large" and reason in model.error for model in big)


@pytest.mark.parametrize("state", ["none", "idle", "busy"])
def test_a_wait_for_any_node_or_for_room_is_told_and_ends_and_blames_no_model(
    cluster, fleet, log, monkeypatch, state
):
    monkeypatch.setattr(admission, "_UNANSWERED_S", 0.1)
    for name in "abc":
        fleet.add(name)
    if state == "busy":
        cluster.members, cluster.is_busy = [SMALL], True
    else:
        cluster.state = state
    with pytest.raises(TimeoutError, match=r"for 0\.3s; .*raise max_wait"):
        run(fleet.job_file(max_wait=0.3, on_failure="copy"), observers=[log])
    assert any(line.startswith("waiting up to 0.3s (max_wait) for a node") for line in log.lines)
    records = Queue(f"{fleet.output}.graphmill").records().values()
    assert {(record.state, record.attempts) for record in records} == {("queued", 0)}
    assert not files_in(fleet.output)


def test_a_model_that_runs_for_longer_than_max_wait_is_left_to_finish(cluster, fleet):
    fleet.add("slow", gated=True)
    cluster.members = [SMALL]
    threading.Thread(
        target=lambda: (fleet.child_of("slow"), time.sleep(2.5), fleet.open_gates())
    ).start()
    assert run(fleet.job_file(max_wait=2)).models[0].status == "done"


@pytest.mark.parametrize(
    ("selector", "fits"),
    [("a", True), ("b", False), ("!a", False), ("in(b,a)", True), ("!in(b,c)", True)],
)
def test_label_selectors(selector, fits):
    needs = Needs(labels=(("pool", selector),))
    assert Node("n", 1, 0, labels={"pool": "a"}).fits(needs) == fits
    assert Node("n", 1, 0).fits(needs) == selector.startswith("!")


def test_waiting_on_one_long_model_costs_at_most_six_requests_a_minute(
    local_executor, fleet, monkeypatch
):
    """Ten minutes pass in two seconds. Each renewal is one create and one delete."""
    minute_s = 0.2
    intervals = [(claim, name) for name in ("RENEW_S", "CLAIM_S", "LOOK_S", "_CONFIRM_S")]
    intervals += [(dispatch, name) for name in ("LOOK_S", "_TICK_S", "_COLLECT_S", "_QUIET_WAIT_S")]
    for module, name in intervals:
        monkeypatch.setattr(module, name, getattr(module, name) * minute_s / 60)
    monkeypatch.setattr(claim, "CLAIM_S", 30)  # a busy test machine must not look like a death
    requests, counted = Counter(), Counter()

    def counting(method):
        original = getattr(Folder, method)
        return lambda *args, **more: requests.update([method]) or original(*args, **more)

    for method in ("list", "stat", "read", "create", "delete", "put"):
        monkeypatch.setattr(Folder, method, counting(method))

    def count_for_ten_minutes():
        fleet.child_of("long")
        before, started = requests.copy(), time.monotonic()
        time.sleep(10 * minute_s)
        counted.update(requests - before, minutes=(time.monotonic() - started) / minute_s)
        fleet.open_gates()

    fleet.add("long", gated=True)
    threading.Thread(target=count_for_ten_minutes).start()
    assert run(fleet.job_file()).models[0].attempts == 1
    assert counted["create"] > 10 and counted["delete"] <= counted["create"] + 1
    others = sum(counted[method] for method in ("list", "stat", "read", "put"))
    assert 0 < others <= 6 * counted["minutes"]


@pytest.mark.parametrize(
    ("keys", "size_bytes", "on_ray"),
    [
        ({}, 1 << 20, False),
        ({}, 1 << 30, True),
        ({"executor": "local", "address": "127.0.0.1:9"}, 1 << 30, False),
        ({"executor": "ray"}, 1 << 20, True),
        ({"address": "127.0.0.1:9"}, 1 << 20, True),
        ({"labels": {"pool": "a"}}, 1 << 20, True),
    ],
)
def test_only_a_small_run_without_a_cluster_does_without_ray(
    fleet, monkeypatch, keys, size_bytes, on_ray
):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    os.truncate(fleet.add("m"), size_bytes)
    job = load_job(fleet.job_file(chain="fold", **keys))
    assert choice.uses_ray(job, make_plan(Snapshot.of(job)).to_do) == on_ray


@pytest.mark.parametrize(
    ("files", "cpus", "most_bytes"),
    [
        ({"cpu.max": "50000 100000", "memory.max": "1000"}, 1, 1000),
        ({"cpu.max": "350000 100000", "memory.max": "max"}, 3, 5000),
        ({"cpu.max": "max 100000"}, 8, 5000),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, 5000),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2, 5000),
        ({"memory/memory.limit_in_bytes": "1000"}, 8, 1000),
    ],
)
def test_a_containers_limits_are_kept(tmp_path, monkeypatch, files, cpus, most_bytes):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert (machine.cpus(), machine.memory_bytes()) == (cpus, most_bytes)
