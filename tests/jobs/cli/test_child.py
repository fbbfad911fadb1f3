"""A single file is optimized in a child process, so that a crash ends in one line."""

import signal
import subprocess
import sys

import onnx
import pytest

from graphmill.engine.runtime.child import Crashed
from tests.jobs.fleet import tiny_model, wait_for
from tests.jobs.rig import is_alive

PLUGIN = """
import os, pathlib, time
from graphmill.engine import hookimpl

def crash(ctx):
    "Crash when the written result is run, as onnxruntime does on some models."
    ctx.verify_with("crash", lambda stem, feeds: os.abort())

def hang(ctx):
    "Never end."
    pathlib.Path("pid.tmp").write_text(str(os.getpid()))
    os.rename("pid.tmp", "pid")
    time.sleep(600)

@hookimpl
def register_passes(registry):
    registry.analysis("crash", crash)
    registry.analysis("hang", hang)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(tiny_model(0), "m.onnx")
    (tmp_path / "trouble.py").write_text(PLUGIN)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/m.onnx").write_text("the earlier result")
    arguments = "optimize m.onnx -o out/m.onnx --plugin trouble.py --chain"
    return [sys.executable, "-m", "graphmill", *arguments.split()]


def test_a_crash_ends_in_one_line_and_keeps_the_old_output(command, tmp_path):
    done = subprocess.run([*command, "fold,crash"], capture_output=True, text=True)
    line = "m.onnx: failed (crash): onnxruntime or a plugin crashed (SIGABRT)\n"
    assert (done.returncode, done.stderr) == (1, line)
    assert (tmp_path / "out/m.onnx").read_text() == "the earlier result"
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["m.onnx"]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_the_child_ends_with_the_command(command, tmp_path, number, status):
    with subprocess.Popen([*command, "hang"]) as parent:
        wait_for((tmp_path / "pid").exists)
        child = int(wait_for((tmp_path / "pid").read_text))
        parent.send_signal(number)
    assert parent.returncode == status
    wait_for(lambda: not is_alive(child), 20)


def test_each_way_to_die_is_named():
    assert "lack of memory" in str(Crashed(-9))
    assert "0xc0000005" in str(Crashed(0xC0000005))  # an access violation on Windows
