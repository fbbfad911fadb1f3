"""Runs on one machine, in a namespace: they stay off the network, and leave nothing behind."""

import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

from graphmill.jobs.state.queue import Queue
from tests.jobs.fleet import files_in, wait_for
from tests.jobs.rig import Host, base_environment, outcomes, require

pytestmark = pytest.mark.slow


@pytest.fixture
def host(tmp_path, site):
    with tempfile.TemporaryDirectory(dir="/tmp") as temp:
        host = Host(tmp_path, temp, base_environment(tmp_path, temp, site))
        yield host
        host.close()


def test_a_run_over_a_folder_uses_only_loopback_and_no_dns(host, fleet):
    require("strace")
    fleet.add("a")
    # A way out, though it leads nowhere: without one, Ray might not even try.
    way_out = "ip link add out type veth; ip addr add 10.78.0.2/24 dev out; ip link set out up"
    host.run("sh", "-ec", f"{way_out}; ip route add default via 10.78.0.1")
    trace = fleet.folder / "trace"
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    strace = ("strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", trace)
    host.run(*strace, "graphmill", "optimize", fleet.source, "-o", fleet.output, "--executor=ray")

    fleet.assert_published("a")
    addresses = set(re.findall(r'inet_(?:addr|pton)\([^"]*"([^"]+)"', trace.read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace.read_text()


def start_slow_run(host, fleet, executor):
    fleet.add("slow", gated=True)
    driver = host.start("graphmill", "run", fleet.job_file(executor=executor), "--json")
    fleet.child_of("slow")
    return driver


def assert_nothing_is_left(host):
    wait_for(lambda: not host.processes(), timeout_s=60)


@pytest.mark.parametrize(
    ("executor", "number", "whom"),
    [
        ("local", signal.SIGINT, "group"),
        ("ray", signal.SIGTERM, "group"),
        ("ray", signal.SIGTERM, "everyone"),  # as systemd does by default
    ],
)
def test_a_signal_leaves_no_process_and_loses_no_attempt(host, fleet, executor, number, whom):
    driver = start_slow_run(host, fleet, executor)
    os.killpg(driver.pid, number) if whom == "group" else host.signal_all(number)

    driver.wait(60)
    assert outcomes(driver, status=128 + number)["slow"]["status"] == "cancelled"
    assert "Traceback" not in driver.err.read_text()
    assert_nothing_is_left(host)
    left = Queue(f"{fleet.output}.graphmill").get("slow.onnx")
    assert left.state == "queued" and left.attempts <= (whom == "everyone")
    assert not [*Path(f"/proc/{host.pid}/root{host.env['TMPDIR']}").glob("graphmill-*")]


@pytest.mark.parametrize("executor", ["local", "ray"])
def test_a_killed_driver_takes_its_workers_along_in_a_container_of_half_a_cpu(
    host, fleet, executor
):
    limit = "mount -t tmpfs cgroup /sys/fs/cgroup; echo 50000 100000 > /sys/fs/cgroup/cpu.max"
    host.run("sh", "-ec", limit)  # only this host's mount namespace sees it
    driver = start_slow_run(host, fleet, executor)
    assert ("Ray has 1 CPUs" in driver.err.read_text()) == (executor == "ray")
    driver.kill()
    driver.wait()
    assert_nothing_is_left(host)


def test_a_full_disk_fails_what_does_not_fit_until_there_is_room(host, fleet):
    for name in "abc":
        fleet.add(name)
    fleet.add("bulky", fault="bulky")
    (disk := fleet.folder / "disk").mkdir()
    host.run("mount", "-t", "tmpfs", "-o", "size=2m", "small", disk)
    # While the bulky model fills the disk, a second worker could not record its own result.
    command = ("graphmill", "run", fleet.job_file(output=str(disk / "out"), workers=1), "--json")
    fleet.output = Path(f"/proc/{host.pid}/root{disk}/out")

    models = outcomes(host.start(*command), status=1)
    assert models["bulky"]["cause"] == "disk_full"
    assert files_in(fleet.output) == {"a.onnx", "b.onnx", "c.onnx"}

    host.run("mount", "-o", "remount,size=20m", disk)
    models = outcomes(host.start(*command))
    assert [model["status"] for model in models.values()] == ["cached", "cached", "done", "cached"]
    host.run("cp", "-r", disk / "out", copy := fleet.folder / "copy")
    fleet.output = copy
    fleet.assert_published("a", "b", "c", "bulky")
