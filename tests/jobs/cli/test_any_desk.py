"""One file can be optimized with nothing that Windows or macOS lack."""

import json
import os
import subprocess
import sys

import onnx
import pytest

from tests.jobs.fleet import tiny_model

# Run by every Python that starts, so also by the child process in which a file is optimized.
WITHOUT_POSIX = """
import multiprocessing.resource_tracker, multiprocessing.popen_spawn_posix, shutil, subprocess
import asyncio, mmap, os, select, signal, socket, sys, time

for name in "fcntl grp posix pty pwd resource syslog termios tty".split():
    sys.modules[name] = None
for module, names in {
    os: "fchmod fchown fdatasync fork geteuid getgid getpgid getuid killpg mkfifo posix_fadvise"
    " posix_fallocate pread pwrite sched_getaffinity sendfile setsid statvfs sysconf wait4"
    " O_DIRECTORY O_NOFOLLOW O_TMPFILE",
    signal: "alarm setitimer SIGALRM SIGHUP SIGKILL SIGPIPE SIGUSR1 SIGUSR2",
    mmap: "MADV_DONTNEED MAP_PRIVATE MAP_SHARED PROT_READ",
    select: "epoll",
    time: "clock_gettime",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
shutil._USE_CP_SENDFILE = False
"""
PROGRAM = """
import json, sys, warnings
from click.testing import CliRunner
import graphmill.engine.testing
from graphmill.engine import *
from graphmill.jobs import *
from graphmill.jobs.cli import main

def command(line):
    done = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    return done.exit_code, done.stderr

if __name__ == "__main__":
    warnings.filterwarnings("error", category=EncodingWarning, module="graphmill")
    settings = Settings(chain=("fold", "patterns", "inplace"), input_shapes={"x": (2, 32)})
    assert optimize("m.onnx", settings).result.verification == "verified"
    print(json.dumps([command(line) for line in sys.argv[1:]]))
"""


@pytest.fixture
def without_posix(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(WITHOUT_POSIX)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "job.yaml").write_text("{sources: m.onnx, output: out, schedule: '0 2 * * *'}")
    onnx.save(tiny_model(0), tmp_path / "m.onnx")

    def run(*lines):
        environment = {**os.environ, "PYTHONPATH": "site", "PYTHONWARNDEFAULTENCODING": "1"}
        command = [sys.executable, "program.py", *lines]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_single_files_work_and_jobs_say_that_they_need_linux(without_posix):
    single = ["--help", "optimize m.onnx -o o.onnx", "inspect m.onnx o.onnx", "plugins"]
    jobs = ["optimize . -o out", "run job.yaml", "schedule job.yaml"]
    outcomes = without_posix(*single, *jobs)
    assert [status for status, _ in outcomes] == [0] * len(single) + [2] * len(jobs), outcomes
    assert "  verified\n" in outcomes[1][1]
    assert all("needs Linux" in message for _, message in outcomes[len(single) :])


@pytest.mark.slow
def test_verifying_measuring_and_editing_work_too(without_posix):
    flags = "--measure --metrics-file m.prom --outputs a0 --cut-inputs m0"
    outcomes = without_posix("verify m.onnx m.onnx", f"optimize m.onnx -o o.onnx {flags}")
    assert {status for status, _ in outcomes} == {0}, outcomes


@pytest.mark.slow
def test_no_other_command_ends_in_a_traceback(without_posix):
    lines = [f"{name} out" for name in ("status", "report", "history", "retry", "run-sharded")]
    for _, message in without_posix(*lines, "new-plugin mine", "explain m.onnx mul-one"):
        assert "Traceback" not in message
