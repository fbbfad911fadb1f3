"""A long build says what it is doing, and a run ends with its CPU time."""

import re

import pytest
from click.testing import CliRunner

from graphmill.jobs.cli import main, optimize, progress

SLOW = """
import os, time
from graphmill.engine import hookimpl, report_progress

def slow(ctx):
    report_progress("step 1 of 2")
    deadline = time.monotonic() + {seconds}
    while time.monotonic() < deadline and not os.path.exists({told!r}):
        time.sleep(0.1)

@hookimpl
def register_passes(registry):
    registry.analysis("slow", slow)
"""


@pytest.mark.parametrize(
    ("source", "seconds"),
    [("source/m.onnx", 0), pytest.param("source", 120, marks=pytest.mark.slow)],
)
def test_progress_reaches_the_user(fleet, monkeypatch, source, seconds):
    fleet.add("m")
    monkeypatch.chdir(fleet.folder)
    for module in (optimize, progress):
        monkeypatch.setattr(module, "PROGRESS_EVERY_S", -1)
    (fleet.folder / "slow.py").write_text(
        SLOW.format(seconds=seconds, told=str(told := fleet.folder / "told"))
    )
    show = progress.Display.progressed

    def progressed(display, name, text):
        show(display, name, text)
        if "step 1 of 2" in text:
            told.touch()

    monkeypatch.setattr(progress.Display, "progressed", progressed)
    line = f"optimize {source} -o out/ --chain slow --plugin slow.py --executor local"
    monkeypatch.setattr(optimize, "in_child", lambda work: work())
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert "m.onnx: running the pass slow: step 1 of 2\n" in result.output
    assert re.search(r"\d s of CPU time", result.output.splitlines()[-1])
