"""What one machine of a fleet has measured reaches the others through the job's state."""

import uuid

import pytest

from graphmill.engine import Remembered, Target
from graphmill.engine.runtime.caches import kept_months
from graphmill.jobs import run
from tests.jobs.fleet import files_in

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


def test_machines_share_what_they_keep_and_forget_and_old_months_are_removed(fleet, on_new_machine):
    folder = fleet.folder / "output.graphmill" / "measured"
    (folder / "2020-01").mkdir(parents=True)
    (folder / "2020-01" / "old.json").write_text("1")
    assert on_new_machine("a") == 0
    [file] = files_in(folder)
    this_month, last_month = kept_months()
    assert file.startswith(this_month)
    (folder / this_month).rename(folder / last_month)
    assert on_new_machine("forgetful") == 1
    assert not files_in(folder)


def test_a_state_that_cannot_keep_measurements_fails_no_model(fleet, on_new_machine):
    (fleet.folder / "output.graphmill").mkdir()
    (fleet.folder / "output.graphmill" / "measured").write_text("in the way")
    assert on_new_machine("a") == 0


def test_the_users_cache_drops_old_months_and_ignores_a_damaged_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "graphmill" / "measured"
    (folder / "2020-01").mkdir(parents=True)
    (remembered := Remembered(int, Target(), "key")).keep(7)
    assert remembered.recall() == 7
    assert Remembered(int, Target(remembers=False), "key").recall() is None
    assert [month.name for month in folder.iterdir()] == [kept_months()[0]]
    (folder / files_in(folder).pop()).write_text("{")
    assert remembered.recall() is None
