"""The deployment's files against their tools' own checks."""

import json
import os
import re
import shlex
import subprocess
from importlib import metadata
from pathlib import Path

import jsonschema
import pytest
import yaml

from graphmill.jobs.cli import main
from graphmill.jobs.spec.jobfile import load_job
from tests.jobs.rig import BIN, require

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def manifest(name):
    return yaml.safe_load((DEPLOY / f"kubernetes/{name}.yaml").read_text())


def check(*command, env=None):
    require(command[0])
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def parse_call(words):
    """Raise unless these words are a right call of `graphmill`."""
    assert Path(words[0]).name == "graphmill"
    main.get_command(None, words[1]).make_context(words[1], words[2:])


def test_the_job_files_load(tmp_path):
    assert load_job(DEPLOY / "jobs/nightly.yaml").schedule
    (file := tmp_path / "job.yaml").write_text(manifest("job")["data"]["nightly.yaml"])
    assert load_job(file).metrics.pushgateway


def test_the_commands_are_right_calls():
    compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
    unit = (DEPLOY / "systemd/graphmill.service").read_text()
    pod = manifest("cronjob")["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    parse_call(shlex.split(compose["services"]["scheduler"]["command"]))
    parse_call(shlex.split(re.search("ExecStart=(.*)", unit)[1]))
    for words in (manifest("rayjob")["spec"]["entrypoint"].split(), pod["containers"][0]["args"]):
        assert words[0] == "timeout"  # Kubernetes' own deadlines do not reach the run
        check(*words[:3], "true")
        parse_call(words[3:])


def test_the_service_shares_a_writable_tmp_with_a_local_ray_node():
    lines = (DEPLOY / "systemd/graphmill.service").read_text().splitlines()
    settings = dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))
    assert "PrivateTmp" not in settings and "DynamicUser" not in settings  # which implies it
    assert "/tmp" in settings["ReadWritePaths"].split()


def test_the_image_is_built_from_files_that_exist_and_does_not_run_as_root():
    text = (DEPLOY / "Dockerfile").read_text()
    copied = {
        name for names in re.findall(r"^COPY (.*) \S+$", text, re.M) for name in names.split()
    }
    assert [name for name in copied if not (ROOT / name).exists()] == []
    assert copied == set(re.findall("!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text()))
    assert re.findall(r"^USER (\d+)", text, re.M) == ["1000"]
    files = [path.read_text() for path in DEPLOY.rglob("*.yaml")]
    tags = {tag for text in files for tag in re.findall(r"image: graphmill:(\S+)", text)}
    assert tags == {metadata.version("graphmill")}


@pytest.mark.slow
def test_promtool_passes_the_configuration_and_the_alerts():
    check("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    check("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml"))


@pytest.mark.slow
def test_the_manifests_pass_kuberays_schemas():
    if not (folder := ROOT.parent / "shared/data/kuberay").is_dir():
        pytest.skip(f"needs KubeRay's schemas in {folder}")
    # A CronJob is no KubeRay resource, but its pod has the schema of a RayJob's submitter.
    submitter = manifest("rayjob")
    pod = manifest("cronjob")["spec"]["jobTemplate"]["spec"]["template"]
    submitter["spec"]["submitterPodTemplate"] = pod
    for document in (manifest("raycluster"), manifest("rayjob"), submitter):
        schema = json.loads((folder / f"{document['kind'].lower()}-v1.schema.json").read_text())
        jsonschema.Draft4Validator(schema).validate(document)


@pytest.mark.slow
def test_compose_accepts_the_file_and_publishes_only_on_loopback(tmp_path):
    env = {"MODELS": str(tmp_path), "RAY_AUTH_TOKEN": "token", "GRAFANA_PASSWORD": "password"}
    done = check(
        "docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format=json", env=env
    )
    services = json.loads(done.stdout)["services"].values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    binds = [v["source"] for s in services for v in s["volumes"] if v["type"] == "bind"]
    assert [source for source in binds if not Path(source).exists()] == []


@pytest.mark.slow
def test_systemd_accepts_the_unit(tmp_path):
    text = (DEPLOY / "systemd/graphmill.service").read_text()
    (unit := tmp_path / "graphmill.service").write_text(
        text.replace("/opt/graphmill/bin", str(BIN))
    )
    assert "graphmill.service" not in check("systemd-analyze", "verify", unit).stderr
