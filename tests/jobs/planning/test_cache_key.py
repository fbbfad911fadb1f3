"""A model is done again when its result could change, and only then."""

from importlib import import_module

import onnx
import pytest

from graphmill.engine import ConfigError
from graphmill.jobs import Job, run
from graphmill.jobs.planning import recipes, versions
from graphmill.jobs.planning.recipes import Recipes
from graphmill.jobs.planning.task import Task
from graphmill.jobs.state.history import Origin
from tests.jobs.fleet import tiny_model

PLUGIN = '''
from graphmill.engine import File, Options, hookimpl

class Table(Options):
    file: File | None = None
    word: str = ""

def look_up(ctx, options: Table):
    """Report what the file holds."""
    ctx.detail(text=options.file.read_text(), path=str(options.file))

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


@pytest.mark.parametrize("package", ["graphmill.engine", "graphmill.plugins"])
def test_a_new_build_of_the_same_version_changes_the_key(package, tmp_path, monkeypatch):
    """The package gains a folder, as a portion of a namespace would give it."""
    module, keys = import_module(package), []
    monkeypatch.setattr(module, "__path__", [*module.__path__, str(tmp_path)])
    for code in ("LIMIT = 1", "LIMIT = 2", "LIMIT = 1"):
        (tmp_path / "rule.py").write_text(code)
        recipes._code_digest.cache_clear()  # as in a new process
        keys.append(key())
    recipes._code_digest.cache_clear()
    assert keys[0] == keys[2] != keys[1]


def test_samples_are_not_in_the_key_but_are_watched(tmp_path):
    made = []
    for text in ("one", "two"):
        (tmp_path / "a.npz").write_text(text)
        made.append(Recipes(Job(sources="in", output="out", inputs=tmp_path)).for_model("m.onnx"))
    assert made[0].digest == made[1].digest and made[0].inputs != made[1].inputs


@pytest.mark.parametrize(("size_mb", "peak_gb"), [(90, 0.4), (104, 0.8), (482, 1.1), (553, 2.0)])
def test_memory_is_reserved_for_the_measured_peaks_of_quantization(size_mb, peak_gb):
    recipe = Recipes(Job(sources="in", output="out", goal="latency")).for_model("m.onnx")
    task = Task("m.onnx", Origin(), 0, recipe, "out", "state")
    assert 1.1 * peak_gb * 1e9 < task.memory_bytes(size_mb * 10**6) < 3 * peak_gb * 1e9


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
    (tmp_path / "t").rename(tmp_path / "moved")
    assert key(**using | {"options": {"look-up": {"file": tmp_path / "moved"}}}) == keys[0]
    assert key(**using | {"chain": "fold"}) == key(chain="fold")
    with pytest.raises(ConfigError, match="/t: not found"):
        key(**using)


def test_an_options_file_is_found_beside_the_job_and_sent_to_the_worker(tmp_path):
    (tmp_path / "tables.py").write_text(PLUGIN)
    (tmp_path / "t").write_text("one")
    onnx.save(tiny_model(0), tmp_path / "m.onnx")
    (tmp_path / "job.yaml").write_text(
        "{sources: m.onnx, output: out, plugins: tables.py, chain: look-up, executor: local,"
        " options: {look-up: {file: t}}}"
    )
    (model,) = run(tmp_path / "job.yaml").models
    details = model.passes[0].details
    assert details["text"] == "one" and details["path"] != str(tmp_path / "t")
