import json
import os
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from graphmill.jobs.cli import main
from tests.engine.plugin_files import install, plugin_text, saying
from tests.manual import ROOT, furnish


def graphmill(*arguments, status=0):
    done = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def files_of(folder):
    files = [f for f in folder.rglob("*") if f.suffix in (".py", ".md", ".toml")]
    return {file.relative_to(folder): file.read_text() for file in files}


def test_the_listing_has_versions_origins_passes_options_and_rules(tmp_path):
    before = '''class Knobs(Options):
    size: int
    """How large."""
    words: tuple[str, ...] = ("a",)
@rule("drop-abs", op.Abs(x), math="finite")
def drop(b, x):
    """Drop it."""
'''
    body = "registry.rules('mine', [drop], 'My rules.', options=Knobs)"
    (trial := tmp_path / "trial.py").write_text(plugin_text(body, before))
    title, *lines = graphmill("plugins", "trial", "--plugin", trial).stdout.splitlines()
    assert title.startswith("trial 0+") and title.endswith(f"({trial})")
    assert lines == [
        "  pass mine: My rules.",
        "    option size (required): How large.",
        '    option words = ["a"]',
        "    rule drop-abs (--math finite): Drop it.",
    ]
    assert "did you mean 'fold'" in graphmill("plugins", "fodl", status=2).stderr


def test_every_built_in_pass_option_and_metric_explains_itself():
    plugins = json.loads(graphmill("plugins", "--json").stdout)["plugins"]
    ours = [plugin for plugin in plugins if plugin["origin"] == "built in"]
    assert len(ours) >= 6 and all(all(plugin["metrics"].values()) for plugin in ours)
    for step in (step for plugin in ours for step in plugin["passes"]):
        assert not [about["name"] for about in (step, *step["options"]) if not about["summary"]]


def test_a_faulty_plugin_is_told_of_and_the_others_work(tmp_path):
    furnish(tmp_path)
    (tmp_path / "bad.py").write_text("import absent")
    (tmp_path / "good.py").write_text(saying("hello"))
    flags = [f"--plugin={tmp_path / name}" for name in ("bad.py", "good.py")]
    listed = json.loads(graphmill("plugins", "--json", *flags, status=1).stdout)
    assert listed["plugins"][-1]["name"] == "good" and "plugin bad" in listed["faults"][0]
    files = (tmp_path / "model.onnx", "-o", tmp_path / "out.onnx")
    command = [sys.executable, "-m", "graphmill", "optimize", *files, "--chain=say", *flags]
    told = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "plugin bad" in told and "say: hello" in told


def test_the_example_is_the_template(tmp_path):
    graphmill("new-plugin", "example", "-o", tmp_path)
    assert files_of(tmp_path) == files_of(ROOT / "plugins/example")


def test_a_new_plugin_passes_its_own_tests(tmp_path):
    graphmill("new-plugin", "graphmill-my-rules", "-o", folder := tmp_path / "new")
    assert not [file for file, text in files_of(folder).items() if "example" in f"{file}{text}"]
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"graphmill": {"my-rules": "graphmill_my_rules"}}
    install(tmp_path / "site", "stand_in", "from graphmill_my_rules import *")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert "5 passed" in done.stdout and done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", ["My Rules", "../up", "9lives", "a--b", "", "fold", "mul-one"])
def test_a_name_that_would_not_work_is_refused(name, tmp_path):
    assert repr(name) in graphmill("new-plugin", name, "-o", tmp_path / "new", status=2).stderr
    assert not (tmp_path / "new").exists()


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "exists already" in graphmill("new-plugin", "acme", "-o", tmp_path, status=2).stderr
    assert (tmp_path / "README.md").read_text() == "mine"
