"""The plugin files that a job names."""

import json

import pytest
from click.testing import CliRunner

from graphmill.engine import ConfigError
from graphmill.jobs import Job, load_job, run
from graphmill.jobs.cli import main
from tests.engine.plugin_files import package_files, saying, write_wheel


def test_files_reach_the_worker_and_count_by_content(fleet):
    fleet.add("m")
    write_wheel(fleet.folder / "w.whl", package_files("wheeled", saying("packed", "wheeled")))
    (trial := fleet.folder / "trial.py").write_text(saying("one"))
    job = fleet.job_file(chain="wheeled,say", plugins=["w.whl", "trial.py"], report="report.csv")

    def outcome(model):
        return model["status"], [report["warnings"] for report in model["passes"]]

    assert outcome(run(job).models[0].model_dump()) == ("done", [["packed"], ["one"]])
    assert "m.onnx" in (fleet.folder / "report.csv").read_text()

    moved = trial.rename(fleet.desk / "trial.py")
    files = [fleet.folder / "w.whl", moved]
    same = Job(sources=fleet.source, output=fleet.output, chain="wheeled,say", plugins=files)
    assert run(same).models[0].status == "cached"

    moved.write_text(saying("two"))
    job = fleet.job_file(chain="wheeled,say", plugins="w.whl")
    printed = CliRunner().invoke(main, ["run", str(job), f"--plugin={moved}", "--json"]).stdout
    assert outcome(json.loads(printed)["models"][0]) == ("done", [["packed"], ["two"]])


def test_a_missing_file_is_an_error_of_the_job_file(fleet):
    with pytest.raises(ConfigError, match=r"job\.yaml:\d+: plugins: .*absent\.whl: No such file"):
        load_job(fleet.job_file(plugins="absent.whl"))
