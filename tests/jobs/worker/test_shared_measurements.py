"""What one machine of a fleet has measured reaches the others through the job's state."""

import uuid
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from graphmill.engine import Remembered, Target
from graphmill.engine.runtime.caches import kept_months
from graphmill.jobs import run
from graphmill.jobs.state.measurements import StateCache
from graphmill.jobs.worker import isolation
from tests.jobs.fleet import files_in

FOREIGN = {"001.csv", "2020-01/notes.json"}
PLUGIN = """
from graphmill.engine import Remembered, hookimpl

def count(ctx):
    remembered = Remembered(int, ctx.target, "models so far")
    earlier = remembered.recall() or 0
    ctx.warn(str(earlier))
    if ctx.model.metadata_props["name"] == "forgetful":
        remembered.forget()
    else:
        remembered.keep(earlier + 1)

@hookimpl
def register_passes(registry):
    registry.analysis("count", count)
"""


@pytest.fixture
def on_new_machine(fleet, monkeypatch):
    """Optimize a new model with an empty cache folder, and give the count that it recalled."""
    (fleet.folder / "count.py").write_text(PLUGIN)

    def recalled(name, **keys):
        monkeypatch.setenv("XDG_CACHE_HOME", str(fleet.folder / uuid.uuid4().hex))
        fleet.add(name)
        models = run(fleet.job_file(chain="count", plugins="count.py", **keys)).models
        [model] = [model for model in models if model.status != "cached"]
        return int(model.passes[0].warnings[0])

    return recalled


def leave_old_files(folder):
    """One expired file of ours, and others whose names sort before this month too."""
    (folder / "2020-01").mkdir(parents=True)
    for name in (f"2020-01/{'a' * 64}.json", *FOREIGN):
        (folder / name).write_text("1")


def test_machines_share_what_they_keep_and_forget_and_old_months_are_removed(fleet, on_new_machine):
    leave_old_files(folder := fleet.folder / "output.graphmill" / "measured")
    assert on_new_machine("a") == 0
    [file] = files_in(folder) - FOREIGN
    this_month, last_month = kept_months()
    assert file.startswith(this_month)
    (folder / this_month).rename(folder / last_month)
    assert on_new_machine("forgetful") == 1
    assert files_in(folder) == FOREIGN


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
def test_a_failing_store_is_asked_only_once_and_fails_no_model(on_new_machine, monkeypatch, error):
    for method in ("read", "write"):
        monkeypatch.setattr(StateCache, method, failing := Mock(side_effect=error))
    assert on_new_machine("a") == 0
    assert StateCache.read.call_count == 1 and not failing.called


def test_the_wait_for_a_store_does_not_count_toward_the_time_limit(on_new_machine, monkeypatch):
    clock = SimpleNamespace(now=0)

    def read(self, name):
        clock.now += 1000
        return b"5"

    monkeypatch.setattr(StateCache, "read", read)
    monkeypatch.setattr(isolation, "time", SimpleNamespace(monotonic=lambda: clock.now))
    assert on_new_machine("a", limits={"time": 100}) == 5


def test_the_users_cache_drops_old_months_and_ignores_a_damaged_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    leave_old_files(folder := tmp_path / "graphmill" / "measured")
    (remembered := Remembered(int, Target(), "key")).keep(7)
    assert remembered.recall() == 7
    assert Remembered(int, Target(remembers=False), "key").recall() is None
    [file] = files_in(folder) - FOREIGN
    assert files_in(folder) > FOREIGN
    (folder / file).write_text("{")
    assert remembered.recall() is None
