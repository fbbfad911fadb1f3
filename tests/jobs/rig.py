"""Real Ray nodes and a real S3 server, on hosts that are network namespaces with no way out."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.jobs.fleet import wait_for

BIN = Path(sys.executable).parent
SECRET = "s3cret-" + secrets.token_hex(8)


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


class Host:
    """Its own network and its own temporary folder. Closing it ends all that runs there."""

    def __init__(self, logs, temp, env):
        require("ip", "unshare", "nsenter")
        if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("needs root, to make network namespaces")
        self.logs, self.env, self.ip = logs, env, "127.0.0.1"
        setup = 'ip link set lo up && mount -t tmpfs tmp "$0" && echo && exec cat'
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", setup, temp],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        self.pid = self._holder.pid
        self._network = Path(f"/proc/{self.pid}/ns/net").readlink()
        self._started = []

    def start(self, *command, env=None):
        """A process with its standard output and error in the files `.out` and `.err`."""
        out, err = (self.logs / f"{self.pid}-{len(self._started)}.{n}" for n in ("out", "err"))
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                ["nsenter", "-t", str(self.pid), "--net", "--mount", *map(str, command)],
                env={**self.env, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        process.out, process.err = out, err
        self._started.append(process)
        return process

    def run(self, *command, status=0, env=None):
        return finish(self.start(*command, env=env), status)

    def processes(self, command=""):
        """What runs here and begins with `command`. Only we start anything in this namespace."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.NoSuchProcess):
                is_here = Path(f"/proc/{process.pid}/ns/net").readlink() == self._network
                if is_here and (not command or " ".join(process.cmdline()).startswith(command)):
                    found.append(process)
        return [process for process in found if process.pid != self.pid]

    def signal_all(self, number):
        for process in (processes := self.processes()):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes

    def kill_all(self):
        wait_for(lambda: not self.signal_all(signal.SIGKILL))
        for process in self._started:
            process.wait()

    def close(self):
        self.kill_all()
        self._holder.communicate()


def finish(process, status=0):
    """Wait for a process, check its exit status, and return its standard output."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(600)
    assert process.returncode == status, process.err.read_text() + process.out.read_text()
    return process.out.read_text()


def outcomes(process, status=0):
    """The models of a run with `--json`, by name less `.onnx`."""
    models = json.loads(finish(process, status))["models"]
    return {model["name"].removesuffix(".onnx"): model for model in models}


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def base_environment(home, temp, site):
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    python_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    env = {"PATH": path, "HOME": str(home), "TMPDIR": str(temp), "PYTHONPATH": python_path}
    return {**env, "ORT_DISABLE_TELEMETRY": "1", "LANG": "C.UTF-8"}


class Cluster:
    """A head without CPUs, two workers of one CPU each, and a host for S3, on one bridge."""

    def __init__(self, folder, site):
        self.folder = folder
        self._temp = tempfile.mkdtemp(prefix="rig", dir="/tmp")  # short, for Ray's sockets
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # no probe for a cloud
        self.env = base_environment(folder, self._temp, site) | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_JOB_STOP_WAIT_TIME_S": "30",  # 3 by default, which a busy machine may overrun
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "AWS_ENDPOINT_URL": "http://10.77.0.4:8333",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self.hosts = [Host(folder, self._temp, self.env) for _ in range(4)]
        self.head, *self.workers, self.storage = self.hosts
        self.address = "10.77.0.1:6379"
        self.dashboard = "http://127.0.0.1:8265"
        self._connect()

    def _connect(self):
        self.head.run("sh", "-ec", "ip link add lan type bridge; ip link set lan up")
        for n, host in enumerate(self.hosts, start=1):
            host.ip = f"10.77.0.{n}"
            if host is not self.head:
                cable = f"ip link add to{n} type veth peer name lan netns {host.pid}"
                self.head.run("sh", "-ec", f"{cable}; ip link set to{n} master lan up")
            host.run("sh", "-ec", f"ip addr add {host.ip}/24 dev lan; ip link set lan up")

    def start_ray(self, *workers):
        """Start the head and these workers, or both workers, unless they run."""
        for stage in ([self.head], workers or self.workers):
            nodes = {host: self._start_node(host) for host in stage if not host.processes()}
            for host, node in nodes.items():
                self._wait_until_started(host, node)

    def _wait_until_started(self, host, node, *flags, env=None):
        """Ray gives its agents 15 s to start, which a busy machine may overrun, so try thrice."""
        for tries_left in (2, 1, 0):
            wait_for(lambda node=node: "--block" in node.out.read_text() or node.poll())
            if node.poll() is None:
                return
            host.kill_all()
            assert tries_left, node.err.read_text()
            node = self._start_node(host, *flags, env=env)

    def _start_node(self, host, *flags, env=None):
        if host is self.head:
            role = ["--head", "--num-cpus=0", f"--temp-dir={self._temp}"]
        else:
            role = [f"--address={self.address}", "--num-cpus=1", f"--memory={2 << 30}"]
            pool = f"pool{self.workers.index(host)}"
            role += [f"--labels=pool={pool}", f"--resources={json.dumps({pool: 1})}"]
        sizes = [f"--node-ip-address={host.ip}", f"--object-store-memory={100 << 20}"]
        env = {"PYTHONUNBUFFERED": "1", **(env or {})}
        return host.start("ray", "start", "--block", *role, *sizes, *flags, env=env)

    def start_autoscaler(self, version, **node_types):
        """Start a head whose autoscaler launches nodes with these resources on the head's host."""
        types = {
            name: {"resources": {**resources, "object_store_memory": 100 << 20}, "max_workers": 1}
            for name, resources in node_types.items()
        }
        types["ray.head.default"] = {"resources": {"CPU": 0}, "max_workers": 0}
        config = {
            "cluster_name": "test",
            "provider": {
                "type": "external",
                "module": "fake_provider.Provider",
                "use_node_id_as_ip": True,
            }
            | {"disable_node_updaters": True, "disable_launch_config_check": True}
            | ({"launch_multiple": True, "head_node_id": _FAKE_HEAD} if version == 2 else {}),
            "available_node_types": {n: {**t, "node_config": {}} for n, t in types.items()},
            "head_node_type": "ray.head.default",
            "max_workers": len(node_types),
            "upscaling_speed": 1.0,
            "idle_timeout_minutes": 10,
            "auth": {},
            "file_mounts": {},
            **{f"{key}_commands": [] for key in _SETUP_STAGES},
            "cluster_synced_files": [],
        }
        (file := self.folder / "autoscaler.yaml").write_text(json.dumps(config))
        env = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        env["RAY_enable_autoscaler_v2"] = str(version - 1)
        shutil.copy(Path(__file__).with_name("fake_provider.py"), self.folder)
        env["PYTHONPATH"] = os.pathsep.join([self.env["PYTHONPATH"], str(self.folder)])
        if version == 2:
            env |= {"RAY_CLOUD_INSTANCE_ID": _FAKE_HEAD}
        flags = (f"--autoscaling-config={file}", "--include-dashboard=false")
        node = self._start_node(self.head, *flags, env=env)
        self._wait_until_started(self.head, node, *flags, env=env)

    def host_of(self, pid):
        return next(host for host in self.hosts if pid in [p.pid for p in host.processes()])

    def drive(self, job_file, *flags, env=None):
        command = ("graphmill", "run", job_file, "--json", f"--address={self.address}")
        return self.head.start(*command, *flags, env=env)

    def start_s3(self):
        require("weed")
        if self.storage.processes():
            return
        # The server's parts meet at fixed sockets in /tmp, so it needs a /tmp of its own.
        private = 'cd $TMPDIR; touch weed; mount --bind "$0" weed; mount --rbind . /tmp'
        self.storage.run("sh", "-ec", f"[ -e /tmp/s3-data ] || ({private})", shutil.which("weed"))
        self.storage.run("mkdir", "-p", "/tmp/s3-data")
        ip = self.storage.ip
        self.storage.start(
            *("/tmp/weed", "server", "-dir=/tmp/s3-data", f"-ip={ip}", f"-ip.bind={ip}", "-s3"),
            *("-s3.port.iceberg=0", "-master.telemetry=false", "-volume.minFreeSpace=10MiB"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=100"),
            env={"TMPDIR": "/tmp", "HOME": "/tmp"},  # it takes its one user from AWS_*
        )

    def copy(self, source, target):
        """Copy a folder to a bucket or back. The test's own process has no way to the server."""
        self.head.run(sys.executable, "-c", _COPY, source, target)

    def close(self):
        for host in self.hosts:
            host.close()
        Path(self._temp).rmdir()


_FAKE_HEAD = "f" * 51 + "00000"  # the id that Ray's fake provider expects of the head
_SETUP_STAGES = ("initialization", "setup", "head_setup", "worker_setup")
_SETUP_STAGES += ("head_start_ray", "worker_start_ray")
_COPY = """
import sys, tempfile, pathlib
from graphmill.jobs.stores import open_store
source, target = map(open_store, sys.argv[1:])
with tempfile.TemporaryDirectory() as scratch:
    for name in source.list():
        target.put(name, source.fetch(name, pathlib.Path(scratch)))
"""
