"""Stores that plugins add."""

import zipfile

import pytest
import yaml

from graphmill.engine import ConfigError, load_plugins
from graphmill.jobs import Job, load_job, run, stores
from tests.jobs.fleet import files_in
from tests.manual import blocks_of

SHELF = """
from graphmill.engine import hookimpl

@hookimpl
def register_stores():
    return {%r: lambda location: None}
"""


@pytest.fixture(autouse=True)
def _forget_plugin_files(monkeypatch):
    monkeypatch.setattr(stores, "_plugin_files", [()])


@pytest.fixture
def zipped(fleet):
    """A job whose source is a zip archive, read by the manual's plugin."""
    (text,) = [block.text for block in blocks_of("stores") if block.title == "zip_store.py"]
    (fleet.folder / "zip_store.py").write_text(text)
    fleet.add("sub/a", data="a.data")
    with zipfile.ZipFile(fleet.folder / "models.zip", "w") as archive:
        for name in ("sub/a.onnx", "sub/a.data"):
            archive.write(fleet.source / name, name)
    source = f"zip://{fleet.folder}/models.zip"
    return fleet.job_file(plugins="zip_store.py", sources=source, chain="fold")


def test_a_job_file_makes_its_plugins_stores_known(zipped):
    source = load_job(zipped).sources[0].path
    assert stores.open_source(f"{source}/sub").list().keys() == {"a.onnx", "a.data"}
    with pytest.raises(ConfigError, match="can only be a source"):
        stores.open_output(source)


@pytest.mark.parametrize("executor", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_workers_read_from_a_plugins_store(zipped, fleet, executor):
    job = Job.model_validate(yaml.safe_load(zipped.read_text()) | {"executor": executor})
    job = job.model_copy(update={"plugins": (str(fleet.folder / "zip_store.py"),)})
    assert [model.status for model in run(job).models] == ["done"]
    fleet.assert_published("sub/a")
    assert [model.status for model in run(job).models] == ["cached"]


def test_a_worker_that_cannot_open_a_store_says_why(zipped, monkeypatch):
    def refuse(location):
        raise ConfigError("no credentials here")

    monkeypatch.setattr("graphmill.jobs.mirror.source.open_source", refuse)
    (model,) = run(zipped).models
    assert (model.cause, model.error) == ("config", "on the worker: no credentials here")


SHELF_OF_VERSIONS = """
import shutil
from pathlib import Path
from graphmill.engine import hookimpl
from graphmill.jobs import Entry, ModelRegistry

class Shelf(ModelRegistry):
    @property
    def versions(self):
        return sorted(Path(self.location.removeprefix("shelf://")).glob("*"))

    def list(self, folder="", recursive=True):
        found = [(version, file) for version in self.versions for file in version.glob("*.onnx")]
        return {file.name: Entry(0, version.name) for version, file in found}

    def stat(self, name):
        return self.list().get(name)

    def register(self, name, files, result):
        version = Path(self.location.removeprefix("shelf://"), str(len(self.versions) + 1))
        version.mkdir(parents=True)
        for file, path in files.items():
            shutil.copy(path, version / file)

@hookimpl
def register_stores():
    return {"shelf": Shelf}
"""


def test_a_registry_gets_a_whole_version_for_each_change(fleet):
    (fleet.folder / "shelf.py").write_text(SHELF_OF_VERSIONS)
    fleet.add("a", data="a.data")
    fleet.write("config.json", "{}")
    keys = {"plugins": "shelf.py", "chain": "fold", "state": "state"}
    job = fleet.job_file(output=f"shelf://{fleet.output}", **keys)
    assert [run(job).models[0].status for _ in range(2)] == ["done", "cached"]
    fleet.write("config.json", '{"labels": 2}')
    assert run(job, prune=True).models[0].status == "done"
    files = ("a.onnx", "a.data", "config.json")
    assert files_in(fleet.output) == {f"{number}/{file}" for number in "12" for file in files}


def test_a_registry_gets_no_new_encoder_while_its_decoder_fails(fleet):
    (fleet.folder / "shelf.py").write_text(SHELF_OF_VERSIONS)
    keys = {"plugins": "shelf.py", "chain": "fold", "state": "state"}
    job = fleet.job_file(output=f"shelf://{fleet.output}", **keys)
    fleet.add("encoder")
    fleet.add("decoder")
    fleet.write("config.json", "{}")
    run(job)
    before = files_in(fleet.output)
    fleet.add("encoder")
    fleet.write("decoder.onnx", "truncated")
    assert [model.cause for model in run(job).models] == ["bad_model", "held_back"]
    assert files_in(fleet.output) == before
    fleet.add("decoder")
    assert not run(job).failures()
    new = {"3/decoder.onnx", "3/config.json", "4/encoder.onnx", "4/config.json"}
    assert files_in(fleet.output) == before | new


def test_an_unknown_scheme_is_explained_by_a_plugin_that_was_left_out(zipped):
    zipped.with_name("zip_store.py").write_text("import no_such_client")
    with pytest.raises(ConfigError, match=r"sources: unknown kind .*no_such_client"):
        load_job(zipped)
    assert load_job(zipped, check_passes=False).output  # as `graphmill status` reads it


def test_a_built_in_scheme_cannot_be_replaced(tmp_path):
    (tmp_path / "shelf.py").write_text(SHELF % "s3")
    assert "clashes" in load_plugins(files=[tmp_path / "shelf.py"]).faults[0]


def test_an_opener_must_return_a_store(tmp_path):
    (tmp_path / "shelf.py").write_text(SHELF % "shelf")
    stores.use_plugin_files([tmp_path / "shelf.py"])
    with pytest.raises(ConfigError, match="must return a Readable"):
        stores.open_source("shelf://a")
