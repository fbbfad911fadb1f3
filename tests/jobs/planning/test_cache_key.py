"""A model is done again when its result could change, and only then."""

import pytest

from graphmill.jobs import Job
from graphmill.jobs.planning import cache_key, versions
from graphmill.jobs.planning.recipes import Recipes

PLUGIN = '''
from graphmill.engine import Options, hookimpl

class Table(Options):
    file: str = ""

def look_up(ctx, options: Table):
    """Do nothing."""

@hookimpl
def register_passes(registry):
    registry.analysis("look-up", look_up)
'''


def key(**keys):
    return Recipes(Job(sources="in", output="out", **keys)).for_model("m.onnx").digest


@pytest.mark.parametrize(
    "unused",
    [
        {"threads": 4},
        {"options": {"inplace": {"alignment": 128}}},
        {"skip": "inplace"},
        {"chain": "fold,patterns", "target": "standard"},
        {"max_loss": 0.1},
        {"history": 9, "requests_per_day": 1e6, "load_time": "1m", "labels": {"pool": "a"}},
    ],
    ids=str,
)
def test_what_cannot_change_the_result_is_not_in_the_key(unused):
    assert key(**unused) == key()


def test_what_can_change_the_result_is_in_the_key():
    latency = {"goal": "latency"}
    jobs = [
        {},
        {"skip": "mul-one"},
        {"skip": "fold"},
        {"math": "finite"},
        {"verify": False},
        latency,
    ]
    jobs += [latency | more for more in ({"threads": 2}, {"max_loss": 0.1}, {"labels": {"a": "b"}})]
    assert len({key(**keys) for keys in jobs}) == len(jobs)


@pytest.mark.parametrize("library", ["graphmill", "onnx", "onnx-ir", "onnxruntime"])
def test_an_upgrade_changes_the_key(library, monkeypatch):
    before = key()
    monkeypatch.setitem(versions._installed(), library, "99")
    assert key() != before


def test_a_new_build_of_the_same_version_changes_the_key(monkeypatch):
    before = key()
    monkeypatch.setattr(cache_key, "_code_digest", lambda package: "edited")
    assert key() != before


def test_a_plugin_counts_only_where_it_is_used_and_so_does_a_file_that_it_reads(tmp_path):
    (plugin := tmp_path / "tables.py").write_text(PLUGIN)
    assert key(plugins=[plugin]) == key()
    using = {
        "plugins": [plugin],
        "chain": "look-up",
        "options": {"look-up": {"file": tmp_path / "t"}},
    }
    keys = []
    for text in ("one", "two", "one"):
        (tmp_path / "t").write_text(text)
        keys.append(key(**using))
    assert keys[0] == keys[2] != keys[1]
