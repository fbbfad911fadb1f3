"""A real Triton loads a job's output. NVIDIA's wheel has only the Python backend."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata

import psutil
import pytest

from tests.jobs.fleet import WIDTH
from tests.jobs.rig import BIN, require

pytestmark = pytest.mark.slow

STATEFUL = f"""backend: "python"
input {{ name: "in" data_type: TYPE_FP32 dims: 1 }}
output {{ name: "out" data_type: TYPE_FP32 dims: 1 label_filename: "names.dat" }}
sequence_batching {{ state {{
    input_name: "x" output_name: "y0" data_type: TYPE_FP32 dims: {WIDTH}
    initial_state {{ name: "start" data_type: TYPE_FP32 dims: {WIDTH} data_file: "start" }}
}} }}
"""
MODEL = """import pathlib

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "in", "data_type": "TYPE_FP32", "dims": [1]})
        config.add_output({"name": "out", "data_type": "TYPE_FP32", "dims": [1]})
        return config

    def initialize(self, _):
        pathlib.Path(__file__).with_name("table.bin").read_bytes()

    def execute(self, requests):
        return []
"""


@pytest.fixture
def load(tmp_path):
    """A function that gives the models of a repository that Triton has made ready."""
    require("unshare", "ip")
    try:
        home = metadata.distribution("nvidia-pytriton").locate_file("pytriton/tritonserver")
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-pytriton")
    (backend := tmp_path / "backends/python").mkdir(parents=True)
    stubs = home / "python_backend_stubs/{}.{}".format(*sys.version_info)
    for file in (*(home / "backends/python").glob("*.*"), *stubs.iterdir()):
        (backend / file.name).symlink_to(file)
    libraries = (sysconfig.get_config_var("LIBDIR"), f"{home}/../../nvidia_pytriton.libs")
    env = {"PATH": f"{BIN}:/usr/sbin:/usr/bin", "LD_LIBRARY_PATH": os.pathsep.join(libraries)}

    def load(repository):
        command = [
            *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"),
            'mount -t tmpfs none /dev/shm && ip link set lo up && exec timeout 120 "$@"',
            *("sh", home / "bin/tritonserver", f"--model-repository={repository}"),
            *(f"--backend-directory={backend.parent}", "--exit-on-error=false"),
            *("--http-address=127.0.0.1", "--allow-grpc=false", "--allow-metrics=false"),
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with psutil.Popen(command, env=env, **pipes) as server:
            log = ""
            while "Started HTTPService" not in log and (line := server.stdout.readline()):
                log += line
            server.kill()
        print(log)
        return {line.split()[1] for line in log.splitlines() if "| READY" in line}

    return load


def test_triton_loads_the_output_as_it_loads_the_source(local, load):
    local.add("stateful/1/model")
    local.write("stateful/config.pbtxt", STATEFUL)
    local.write("stateful/names.dat")
    local.write("stateful/initial_state/start", "\0" * 4 * WIDTH)
    for model in ("stateful", "unconfigured"):
        local.write(f"{model}/1/model.py", MODEL)
        local.write(f"{model}/1/table.bin")
    assert local.run() == {"stateful/1/model": "done"}
    output = local.fleet.output
    assert load(output) == {"stateful", "unconfigured"}
    shutil.rmtree(output / "stateful/initial_state")
    assert load(output) == {"unconfigured"}
