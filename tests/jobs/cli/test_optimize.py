import json
import re
import subprocess
import sys

import onnx
import pytest
from click.testing import CliRunner

from graphmill.jobs.cli import main


def imports_of(*arguments):
    command = [sys.executable, "-v", "-m", "graphmill", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return set(re.findall(r"^import '(\w+)", log, re.MULTILINE))


def test_help_imports_nothing_heavy():
    assert not imports_of("--help") & {"numpy", "onnx", "pydantic", "ray", "rich"}


def test_help_lists_the_commands_of_plugins():
    assert re.search(r"pack +Place buffers", CliRunner().invoke(main, ["--help"]).stdout)


def test_one_file_imports_nothing_of_the_fleet(fleet):
    imported = imports_of("optimize", fleet.add("m"), "-o", fleet.output / "m.onnx")
    fleet.assert_published("m")
    assert "onnx_ir" in imported
    assert not imported & {"obstore", "prometheus_client", "psutil", "ray", "rich", "yaml"}


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_numpy_keeps_to_one_thread(fleet, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    program = (
        "import os; from graphmill.jobs.cli import main; main(standalone_mode=False); "
        "import numpy; print(len(os.listdir('/proc/self/task')))"
    )
    words = ["optimize", fleet.add("m"), "-o", fleet.output / "m.onnx", "--dry-run"]
    assert subprocess.check_output([sys.executable, "-c", program, *words]).split()[-1] == b"1"


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_command_has_help(name):
    assert f"{name} [OPTIONS]" in CliRunner().invoke(main, [name, "--help"]).stdout


def test_flags_reach_the_engine_and_json_reaches_standard_output(fleet):
    flags = ["--chain", "fold", "--dim", "N=2", "--no-verify", "--json"]
    result = CliRunner().invoke(
        main, ["optimize", str(fleet.add("m")), "-o", f"{fleet.output}/", *flags]
    )
    (model,) = json.loads(result.stdout)["models"]
    assert (model["status"], model["verification"]) == ("done", "unverified")
    assert [report["name"] for report in model["passes"]] == ["fold"]
    assert onnx.load(model["output"]).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["junk.onnx"], 1, "failed (bad_model)"),
        (["missing.onnx"], 2, "missing.onnx: not found"),
        (["."], 2, "name a folder"),
        (["m.onnx", "--chain", "flod"], 2, "did you mean 'fold'"),
        (["m.onnx", "--set", "fold.nope=1"], 2, "unknown fold option"),
        (["m.onnx", "--set", "fold"], 2, "is not PASS.OPTION=VALUE"),
        (["m.onnx", "--dim", "N=two"], 2, "dims.N"),
    ],
)
def test_faults_are_told_in_a_line(fleet, monkeypatch, arguments, status, message):
    fleet.add("m")
    fleet.write("junk.onnx")
    monkeypatch.chdir(fleet.source)
    result = CliRunner().invoke(main, ["optimize", *arguments, "-o", "out.onnx"])
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr.splitlines()[-1]
    assert not (fleet.source / "out.onnx").exists()


def test_a_folder_runs_on_a_ray_of_our_own(fleet):
    fleet.add("a")
    fleet.add("sub/b")
    fleet.write("[red]junk\x1b.onnx")
    fleet.output.mkdir()
    command = [sys.executable, "-m", "graphmill", "optimize", fleet.source, "-o", fleet.output]
    done = subprocess.run([*command, "--json", "--workers=1"], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    models = json.loads(done.stdout)["models"]
    assert [model["status"] for model in models] == ["failed", "done", "done"]
    assert r"NEW: [red]junk\x1b.onnx failed (bad_model)" in done.stderr
    fleet.assert_published("a", "sub/b")
