"""The Ray that we start for ourselves: sealed off, and gone when we are."""

import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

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
    host.run(*strace, "graphmill", "optimize", fleet.source, "-o", fleet.output)

    fleet.assert_published("a")
    addresses = set(re.findall(r'inet_(?:addr|pton)\([^"]*"([^"]+)"', trace.read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace.read_text()


def test_ctrl_c_leaves_no_process_and_loses_no_attempt(host, fleet):
    fleet.add("slow", gated=True)
    command = ("graphmill", "run", fleet.job_file(), "--json")
    driver = host.start(*command)
    fleet.child_of("slow")
    os.killpg(driver.pid, signal.SIGINT)

    assert outcomes(driver, status=130)["slow"]["status"] == "cancelled"
    assert "Traceback" not in driver.err.read_text()
    wait_for(lambda: not host.processes())
    left = outcomes(host.start("graphmill", "status", fleet.output, "--json"))["slow"]
    assert (left["status"], left["attempts"]) == ("queued", 0)


def test_a_driver_killed_outright_takes_its_ray_along(host, fleet):
    fleet.add("slow", gated=True)
    driver = host.start("graphmill", "run", fleet.job_file())
    fleet.child_of("slow")
    agents = [process for process in host.processes() if "Agent" in str(process.cmdline())]
    driver.kill()
    wait_for(lambda: set(host.processes()) <= set(agents))  # Ray's agents end a minute later


def test_a_full_disk_fails_what_does_not_fit_until_there_is_room(host, fleet):
    for name in "abc":
        fleet.add(name)
    fleet.add("bulky", fault="bulky")
    (disk := fleet.folder / "disk").mkdir()
    host.run("mount", "-t", "tmpfs", "-o", "size=2m", "small", disk)
    command = ("graphmill", "run", fleet.job_file(output=str(disk / "out")), "--json")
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
