"""Real processes die, freeze and fill up, and every good model is still published once."""

import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from graphmill.jobs import run
from graphmill.jobs.state import claim
from graphmill.jobs.state.control import status_of
from graphmill.jobs.state.queue import Queue, state_location
from tests.engine.plugin_files import saying
from tests.jobs.fleet import files_in, wait_for
from tests.jobs.rig import SECRET, Cluster, finish, is_alive, outcomes

pytestmark = pytest.mark.slow

GOOD = ("a", "b", "c", "d")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, site):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), site)
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(hosts):
    hosts.start_ray()
    return hosts


@pytest.fixture
def fleet(fleet):
    for name in GOOD:
        fleet.add(name)
    return fleet


def statuses(models):
    return {name: model["cause"] or model["status"] for name, model in models.items()}


def all_done(*more):
    return dict.fromkeys((*GOOD, *more), "done")


def once_each(**others):
    return {**dict.fromkeys(GOOD, 1), **others}


def states(fleet):
    records = Queue(state_location(str(fleet.output))).records()
    return {name.removesuffix(".onnx"): status_of(record) for name, record in records.items()}


def wait_until_good_ones_are_done(fleet):
    wait_for(lambda: states(fleet).items() >= all_done().items())


@pytest.fixture
def run_after_a_death(local_executor, monkeypatch):
    """Run a job here, without the 30 s wait for dead claims that the frozen node's test has."""
    monkeypatch.setattr(claim, "CLAIM_S", 0.1)
    return lambda job: {m.name.removesuffix(".onnx"): m.status for m in run(job).models}


def test_models_that_crash_or_fit_no_node_fail_alone(cluster, fleet):
    fleet.add("segfault", fault="segfault")
    fleet.add("for-gpu")
    with (fleet.source / "vast.onnx").open("wb") as file:
        file.truncate(1 << 30)
    overrides = [{"match": "for-gpu.onnx", "resources": {"GPU": 1}}]
    models = outcomes(cluster.drive(fleet.job_file(overrides=overrides)), status=1)

    causes = {"segfault": "crash", "vast": "too_large", "for-gpu": "too_large"}
    assert statuses(models) == {**all_done(), **causes}
    assert "which no node has (the largest has 2.0 GiB" in models["vast"]["error"]
    assert (models["segfault"]["attempts"], models["vast"]["attempts"]) == (3, 0)
    fleet.assert_published(*GOOD)


def test_resources_and_labels_choose_the_node_and_an_urgent_run_needs_no_free_cpu(cluster, fleet):
    names = ("by-label", "by-resource")
    for name in names:
        fleet.add(name, gated=True, layers=2)
    overrides = [
        {"match": "by-label.onnx", "labels": {"pool": "!in(pool0,pool2)"}},
        {"match": "by-resource.onnx", "resources": {"pool0": 1}},
    ]
    nightly = cluster.drive(job := fleet.job_file(overrides=overrides))
    assert [cluster.host_of(fleet.child_of(name)) for name in names] == cluster.workers[::-1]

    assert statuses(outcomes(cluster.drive(job, "d.onnx")))["d"] == "done"
    fleet.open_gates()
    assert statuses(outcomes(nightly)) == {**all_done(*names), "d": "cached"}
    assert fleet.times_seen() == once_each(**dict.fromkeys(names, 1))


def test_plugin_files_reach_the_workers_through_ray_client(cluster, fleet):
    (fleet.folder / "trial.py").write_text(saying("hello"))
    job = fleet.job_file(chain="say", plugins="trial.py")
    command = ("graphmill", "run", job, "--json", f"--address=ray://{cluster.head.ip}:10001")
    cluster.storage.run("ip", "route", "add", "unreachable", cluster.head.ip)
    driver = cluster.storage.start(*command)
    wait_for(lambda: "waiting up to 2m for the Ray at ray://" in driver.err.read_text())
    cluster.storage.run("ip", "route", "del", "unreachable", cluster.head.ip)

    models = outcomes(driver)
    assert statuses(models) == all_done()
    assert models["a"]["passes"][0]["warnings"] == ["hello"]


@pytest.mark.parametrize("address", ["{}:6379", "ray://{}:10001"])
def test_a_wrong_token_is_not_tried_again(cluster, fleet, address):
    flag = "--address=" + address.format(cluster.head.ip)
    driver = cluster.drive(fleet.job_file(), flag, env={"RAY_AUTH_TOKEN": "0" * 64})
    finish(driver, status=1)
    log = driver.err.read_text()
    assert "cannot join the Ray at" in log and "waiting up to" not in log


def test_a_killed_worker_and_a_replaced_source(cluster, fleet):
    fleet.add("victim", gated=True)
    fleet.add("moving", gated=True)
    driver = cluster.drive(fleet.job_file())
    child = fleet.child_of("victim")
    fleet.child_of("moving")
    psutil.Process(child).parent().parent().kill()
    wait_for(lambda: not is_alive(child))
    fleet.add("moving")
    fleet.open_gates()

    assert statuses(outcomes(driver)) == all_done("victim", "moving")
    assert fleet.times_seen() == once_each(victim=2, moving=2)
    assert "victim.onnx: trying again (worker_lost)" in driver.err.read_text()
    assert "moving.onnx: trying again (source_changed)" in driver.err.read_text()
    fleet.assert_published(*GOOD, "victim", "moving")


def test_two_drivers_share_the_work(hosts, fleet):
    more = [f"m{n}" for n in range(20)]
    for name in more:
        fleet.add(name)
    fleet.add("first", gated=True, layers=2)
    one = hosts.drive(fleet.job_file(executor="local"), "--workers=1")
    fleet.child_of("first")
    two = hosts.drive(fleet.folder / "job.yaml")
    fleet.child_of("m0")
    fleet.open_gates()

    runs = [statuses(outcomes(driver)) for driver in (one, two)]
    names = [*GOOD, *more, "first"]
    assert all(sorted(run[name] for run in runs) == ["cached", "done"] for name in names)
    assert (runs[0]["first"], runs[1]["m0"]) == ("done", "done")
    assert fleet.times_seen() == dict.fromkeys(names, 1)
    fleet.assert_published(*names)


def test_cancel_ends_a_running_model(cluster, fleet):
    fleet.add("slow", gated=True)
    driver = cluster.drive(fleet.job_file())
    child = fleet.child_of("slow")
    assert states(fleet)["slow"] == "running"
    cluster.workers[0].run("graphmill", "cancel", fleet.output, "slow.onnx")

    assert statuses(outcomes(driver, status=1)) == {**all_done(), "slow": "cancelled"}
    wait_for(lambda: not is_alive(child))
    fleet.assert_published(*GOOD)


def test_a_killed_driver_is_followed_by_another(cluster, fleet, run_after_a_death):
    fleet.add("victim", gated=True)
    driver = cluster.drive(job := fleet.job_file())
    child = fleet.child_of("victim")
    wait_until_good_ones_are_done(fleet)
    driver.kill()
    wait_for(lambda: not is_alive(child))
    fleet.open_gates()

    assert run_after_a_death(job) == {**dict.fromkeys(GOOD, "cached"), "victim": "done"}
    assert fleet.times_seen() == once_each(victim=2)
    fleet.assert_published(*GOOD, "victim")


def test_a_killed_node_is_replaced_by_one_that_joins(cluster, fleet):
    fleet.add("victim", gated=True)
    fleet.add("other", gated=True)
    driver = cluster.drive(fleet.job_file())
    node = cluster.host_of(fleet.child_of("victim"))
    fleet.child_of("other")
    demand = "{'CPU': 1.0, 'memory'"
    wait_for(lambda: demand in cluster.head.run("ray", "status", f"--address={cluster.address}"))
    node.kill_all()
    (fleet.desk / "victim.gate").unlink()
    cluster.start_ray()
    wait_for((fleet.output / "victim.onnx").exists)  # on the new node, since the other is held
    fleet.open_gates()

    assert statuses(outcomes(driver)) == all_done("victim", "other")
    assert fleet.times_seen() == once_each(victim=2, other=1)
    fleet.assert_published(*GOOD, "victim", "other")


def test_a_frozen_node_publishes_nothing_when_it_thaws(cluster, fleet):
    fleet.add("victim", gated=True, layers=2)
    driver = cluster.drive(fleet.job_file())
    node = cluster.host_of(child := fleet.child_of("victim"))
    node.signal_all(signal.SIGSTOP)
    fleet.open_gates()
    try:
        assert statuses(outcomes(driver)) == all_done("victim")
        published = (fleet.output / "victim.onnx").stat()
        node.signal_all(signal.SIGCONT)
        wait_for(lambda: not is_alive(child))
        assert states(fleet) == all_done("victim")
    finally:
        node.kill_all()
    assert (fleet.output / "victim.onnx").stat().st_ctime_ns == published.st_ctime_ns
    assert fleet.times_seen() == once_each(victim=2)
    fleet.assert_published(*GOOD, "victim")


def s3_job(cluster, fleet, **keys):
    cluster.start_s3()
    bucket = f"s3://models/{fleet.folder.name}"
    cluster.head.run(sys.executable, "-c", "from graphmill.jobs.stores import open_store as s;"
                     f"s('{bucket}').create('ready', b'')")  # fmt: skip
    cluster.copy(fleet.source, f"{bucket}/in")
    return bucket, fleet.job_file(sources=f"{bucket}/in", output=f"{bucket}/out", **keys)


def submit(cluster, fleet, *flags):
    where = (f"--address={cluster.dashboard}", f"--working-dir={fleet.folder / 'job'}")
    (fleet.folder / "job").mkdir(exist_ok=True)
    (fleet.folder / "job/job.yaml").write_text((fleet.folder / "job.yaml").read_text())
    command = ("timeout", "1h", "graphmill", "run", "job.yaml")  # as the manifests have it
    return cluster.head.start("ray", "job", "submit", *where, *flags, "--", *command)


def test_ray_job_submit_with_only_s3_shared(cluster, fleet):
    fleet.add("triton/1/model", data="weights.bin", fault="emit")
    fleet.write("triton/config.pbtxt")
    fleet.add("odd name #1+%é")
    fleet.add("leak", fault="leak")
    fleet.add("left", gated=True)
    fleet.add("right", gated=True)
    bucket, _ = s3_job(cluster, fleet, strict=True, fail_on="new")
    job = submit(cluster, fleet)
    assert {cluster.host_of(fleet.child_of(n)) for n in ("left", "right")} == set(cluster.workers)
    fleet.open_gates()

    log = finish(job, status=1)
    assert "NEW: leak.onnx failed (pass)" in log and "denied for ***" in log
    assert "8 done, 1 failed; 8 of 8 verified" in log
    cluster.copy(f"{bucket}/out", fleet.output)
    fleet.assert_published(*GOOD, "triton/1/model", "odd name #1+%é", "left", "right")
    assert {"triton/config.pbtxt", "triton/1/model.plan/rank0.txt"} < files_in(fleet.output)
    assert "triton/1/weights.bin" in files_in(fleet.output)
    cluster.copy(f"{bucket}/out.graphmill/queue", state := fleet.folder / "state")
    records = "".join((state / name).read_text() for name in files_in(state))
    assert "denied for ***" in records
    assert not any(secret in log + records for secret in (SECRET, cluster.env["RAY_AUTH_TOKEN"]))

    assert "8 cached, 1 failed" in finish(submit(cluster, fleet), status=0)
    assert set(fleet.times_seen().values()) == {1}


def test_three_variants_from_s3_to_s3(cluster, fleet):
    for name in GOOD[1:]:
        (fleet.source / f"{name}.onnx").unlink()
    fleet.add("triton/1/model", data="model.onnx_data")
    fleet.write("triton/config.pbtxt")
    bucket, _ = s3_job(cluster, fleet)
    variants = {
        "gpu": {"labels": {"pool": "pool0"}},
        "cpu": {"goal": "latency", "output": f"{bucket}/cpu", "resources": {"pool1": 1}},
        "web": {"goal": "size", "suffix": "_small", "resources": {"pool1": 1}},
    }
    job = fleet.job_file(sources=f"{bucket}/in", output=f"{bucket}/out", variants=variants)
    names = [
        form.format(m) for m in ("a", "triton/1/model") for form in ("{}", "cpu:{}", "{}_small")
    ]
    for status in ("done", "cached"):
        assert statuses(outcomes(cluster.drive(job))) == dict.fromkeys(names, status)
        assert fleet.times_seen() == {"a": 2, "triton-1-model": 2}  # two share the exact phase

    cluster.copy(bucket, copy := fleet.folder / "bucket")
    mirrored = files_in(fleet.source)
    assert files_in(copy / "cpu") == mirrored
    assert files_in(copy / "out") == mirrored | {
        n.replace(".onnx", "_small.onnx") for n in mirrored
    }
    records = Queue(str(copy / "out.graphmill")).records()
    assert all(records[f"{name}.onnx"].commit.result.verification == "verified" for name in names)


@pytest.mark.parametrize("how", ["stop", "deadline"])
def test_a_ray_job_that_is_ended_leaves_nothing_running(cluster, fleet, how):
    fleet.add("slow", gated=True)
    fleet.job_file()
    job = submit(cluster, fleet, f"--submission-id={how}")
    child = fleet.child_of("slow")
    server = psutil.Process(child).ppid()
    wait_until_good_ones_are_done(fleet)
    if how == "stop":
        cluster.head.run("ray", "job", "stop", f"--address={cluster.dashboard}", how)
    else:
        (timeout,) = cluster.head.processes("timeout ")
        timeout.send_signal(signal.SIGALRM)  # its time is up

    finish(job, status=0 if how == "stop" else 1)
    wait_for(lambda: not is_alive(child) and not is_alive(server))
    assert states(fleet) == {**all_done(), "slow": "queued"}


def test_s3_goes_away_for_20_seconds(cluster, fleet):
    fleet.add("caught", gated=True, layers=2)
    bucket, job = s3_job(cluster, fleet)
    driver = cluster.drive(job)
    fleet.child_of("caught")

    def route(verb):
        for host in (cluster.head, *cluster.workers):
            host.run("ip", "route", verb, "unreachable", cluster.storage.ip)

    route("add")
    try:
        fleet.open_gates()
        time.sleep(20)  # the fault itself
        assert "caught.onnx: 8 ->" not in driver.err.read_text()
    finally:
        route("del")

    assert statuses(outcomes(driver)) == all_done("caught")
    cluster.copy(f"{bucket}/out", fleet.output)
    fleet.assert_published(*GOOD, "caught")


def test_a_killed_head_loses_nothing(cluster, fleet, run_after_a_death):
    fleet.add("victim", gated=True)
    impatient = {"RAY_gcs_rpc_server_reconnect_timeout_s": "10"}  # 60 by default
    driver = cluster.drive(job := fleet.job_file(), env=impatient)
    fleet.child_of("victim")
    wait_until_good_ones_are_done(fleet)
    for process in cluster.head.processes():
        if process.pid != driver.pid:
            with suppress(psutil.NoSuchProcess):  # it may have ended with its parent
                process.kill()
    assert driver.wait(300) != 0
    for host in (cluster.head, *cluster.workers):
        host.kill_all()
    fleet.open_gates()

    assert run_after_a_death(job) == {**dict.fromkeys(GOOD, "cached"), "victim": "done"}
    assert fleet.times_seen() == once_each(victim=2)
    fleet.assert_published(*GOOD, "victim")
