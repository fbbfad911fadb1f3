"""Each guide works from its first step to its last, on its real models and an installed wheel.

Downloads run here. All else runs in a network namespace with no way out, so that the guides' own
`ray start` and ports are safe to use.
"""

import os
import re
import signal
import tempfile
from contextlib import suppress

import pytest
from huggingface_hub import hf_hub_download

from tests.installation import build_wheel, new_environment, shell
from tests.jobs.fleet import wait_for
from tests.jobs.rig import Host, base_environment, finish
from tests.manual import GUIDES, ROOT, blocks_of

pytestmark = pytest.mark.slow

QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
# Ray takes its address from the default route. This one ends at the other end of its own cable.
DEAD_END = """ip link add lan type veth peer name end; ip link set lan up; ip link set end up
ip addr add 10.77.0.1/24 dev lan; ip route add default dev lan"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "config.json", force_download=True)
    except Exception as error:  # the client's network errors share no base class
        pytest.skip(f"needs the Hugging Face Hub: {error}")
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # no probe for a cloud
    with tempfile.TemporaryDirectory(prefix="rig", dir="/tmp") as temp:  # short, for Ray's sockets
        installed = new_environment(home / "venv", build_wheel(home))
        yield base_environment(home, temp, "") | installed | QUIET_RAY | {"PYTHONUNBUFFERED": "1"}


@pytest.fixture
def host(environment, tmp_path_factory):
    host = Host(tmp_path_factory.mktemp("logs"), environment["TMPDIR"], environment)
    host.run("sh", "-ec", DEAD_END)
    yield host
    host.close()


def wording(text):
    """The text without what varies from run to run: numbers, paths, names with digits, spacing."""
    return re.sub(r"[\s#]*#[\s#]*|\s+", " ", re.sub(r"\S*[\d/]\S*", "#", text)).strip()


def start_server(host, command, until):
    """Ray gives its agents 15 s to start, which a busy machine may overrun, so it gets 3 tries."""
    for tries_left in (2, 1, 0):
        process = host.start(*command)
        wait_for(lambda p=process: until in p.out.read_text() or p.poll() is not None)
        if process.poll() is None:
            return process
        said = process.out.read_text()
        assert tries_left and "timed out during startup" in said, said
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def follow(block, host, folder):
    """Do what the block says, and check the last line of each output that it shows."""

    def local(text):
        return text.replace("/tmp/shared", f"{folder}/shared")

    if block.title:
        (folder / block.title).parent.mkdir(exist_ok=True)
        (folder / block.title).write_text(local(block.text))
        return
    if block.language == "python":
        host.run("env", "-C", folder, "python", "-c", block.text)
        return
    prelude, steps = f"cd {folder}; exec 2>&1", block.steps()
    for number, (line, shown) in enumerate(steps, start=1):
        if line.startswith("export "):
            prelude += f"; {line}"
        elif line.startswith("hf download "):
            shell(local(line), folder, {**os.environ, "PATH": host.env["PATH"]})
        else:
            command = "bash", "-o", "pipefail", "-c", f"{prelude}; {local(line)}"
            if block.until and number == len(steps):
                process = start_server(host, command, block.until)
            else:
                process = host.start(*command)
                finish(process, block.status if number == len(steps) else 0)
            print(f"$ {line}\n{process.out.read_text()}")
            last = next((text for text in reversed(shown) if text.strip(" -.")), "")
            assert wording(last) in wording(process.out.read_text()), block.where


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_can_be_followed(page, host, tmp_path):
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    for block in blocks_of(page):
        if block.runs or block.title:
            follow(block, host, tmp_path)
