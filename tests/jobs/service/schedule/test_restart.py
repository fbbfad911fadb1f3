"""The real scheduler with its own Ray, on a host with only loopback."""

import tempfile
import time

import pytest

from graphmill.jobs.state.runs import last_runs
from tests.jobs.fleet import wait_for
from tests.jobs.rig import Host, base_environment, finish

pytestmark = pytest.mark.slow


@pytest.fixture
def host(tmp_path, site):
    with tempfile.TemporaryDirectory(prefix="rig", dir="/tmp") as temp:
        host = Host(tmp_path, temp, base_environment(tmp_path, temp, site))
        yield host
        host.close()


def test_a_killed_scheduler_leaves_nothing_running_and_its_successor_finishes(host, fleet):
    fleet.add("a", gated=True)
    first = host.start("graphmill", "schedule", fleet.job_file(schedule="* * * * * *"))
    fleet.child_of("a")
    first.kill()
    first.wait()
    wait_for(lambda: not host.processes())

    fleet.open_gates()
    in_half_a_day = time.strftime("%M %H * * *", time.gmtime(time.time() + 12 * 3600))
    second = host.start("graphmill", "schedule", fleet.job_file(schedule=in_half_a_day))
    wait_for(lambda: "finished: 1 done" in second.err.read_text())
    second.terminate()
    finish(second)
    fleet.assert_published("a")
    assert len(last_runs(f"{fleet.output}.graphmill")) == 1
    wait_for(lambda: not host.processes())
