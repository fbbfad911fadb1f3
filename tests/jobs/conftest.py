from contextlib import closing
from types import SimpleNamespace

import pytest

from graphmill.jobs.executors import local, machine
from graphmill.jobs.worker.children import ForkServer
from tests.jobs.fleet import Fleet, install_faulty_plugin


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.open_gates()


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder for PYTHONPATH that holds the faulty plugin."""
    return install_faulty_plugin(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="session")
def fork_server():
    with closing(ForkServer()) as server:
        yield server


@pytest.fixture
def local_executor(monkeypatch, site, fork_server):
    """Runs see the faulty plugin and one CPU, and share a warm fork server to save time.

    `starts` counts the runs that needed workers.
    """
    counts = SimpleNamespace(starts=0)

    def shared_server(plugin_files):
        counts.starts += 1
        if plugin_files:
            return ForkServer(plugin_files)
        return SimpleNamespace(
            take=fork_server.take,
            give_back=fork_server.give_back,
            last_output=fork_server.last_output,
            close=lambda: None,
        )

    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(local, "ForkServer", shared_server)
    monkeypatch.setattr(machine, "cpus", lambda: 1)
    return counts
