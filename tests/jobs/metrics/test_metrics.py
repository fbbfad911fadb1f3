import base64
import re
import socket
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer

import pytest
from click.testing import CliRunner
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from graphmill.engine import ConfigError
from graphmill.engine.result import Blame, PassReport
from graphmill.jobs import load_job
from graphmill.jobs.cli import main
from graphmill.jobs.metrics import export
from graphmill.jobs.metrics import recorder as recorder_module
from graphmill.jobs.metrics.export import serving
from graphmill.jobs.metrics.families import Families
from graphmill.jobs.metrics.recorder import Recorder
from graphmill.jobs.spec.outlets import Outlets, split_address
from graphmill.jobs.state.runs import save_run
from tests.jobs.results import cached, done, failed, measured, run_of
from tests.jobs.rig import require


def parse(text):
    """Values by name, less the prefix, and by the labels other than the fleet."""
    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = [value for key, value in sorted(sample.labels.items()) if key != "fleet"]
            key = " ".join([sample.name.removeprefix("graphmill_"), *labels])
            assert key not in values
            values[key] = sample.value
    return values


def reporting(**metrics):
    return [PassReport(name="inplace", metrics=metrics)]


def recorded(*models, fleet="night"):
    families = Families()
    recorder = Recorder(families, fleet)
    for model in models:
        recorder.finished(model)
    recorder.ended(run_of(*models))
    return families, recorder


def exposed(families):
    return generate_latest(families.registry).decode()


def mixed_run():
    blame = Blame(pass_name="fold", plugin="fold", value="y", reason="differs")
    return (
        done("secret-a"),
        done("secret-b", verification="unverified", passes=reporting(arena_bytes=100)),
        cached("secret-c", passes=reporting(arena_bytes=300), blamed=[blame]),
        failed("secret-d", "verification", verification="failed", nodes_before=99, seconds=1),
        failed("secret-e", "made up by a plugin"),
        failed("secret-f", known=True, attempts=0, seconds=5),
    )


def test_counters_hold_this_runs_work_and_gauges_the_whole_fleet():
    families, recorder = recorded(*mixed_run())
    recorder.retried("secret-a", "worker_lost", "gone")
    text = exposed(families)
    expected = {
        "jobs_total done": 2,
        "jobs_total cached": 1,
        "jobs_total failed": 3,
        "jobs_total cancelled": 0,
        "failures_total verification": 1,
        "failures_total internal": 1,
        "retries_total worker_lost": 1,
        "verifications_total verified": 1,
        "verifications_total unverified": 1,
        "verifications_total failed": 1,
        "rewrites_total fold mul-one": 4,
        "job_duration_seconds_sum": 5,
        "pass_duration_seconds_count inplace": 1,
        "nodes_total before": 20,
        "model_bytes_total after": 3000,
        "fleet_nodes before": 30,
        "fleet_size_bytes after": 4500,
        "fleet_models verified": 2,
        "fleet_new_failures": 2,
        "fleet_wrong_results": 2,
        "last_run_duration_seconds": 90,
        "arena_bytes max": 300,
        "arena_bytes mean": 200,
        "arena_bytes sum": 400,
    }
    assert {key: parse(text)[key] for key in expected} == expected
    assert "secret" not in text


def test_savings_are_exported_for_the_fleet_and_for_a_bounded_number_of_models(monkeypatch):
    monkeypatch.setattr(recorder_module, "MOST_NAMED_MODELS", 2)
    models = [
        measured('big"', 4, 1, requests_per_day=10),
        measured("small", 2, 1),
        measured("slow", 0.5, 1, pinned=True),
    ]
    families, recorder = recorded(*models)
    values = parse(exposed(families))
    assert [values[f"fleet_inference_cpu_seconds {s} "] for s in ("before", "after")] == [6.5, 3]
    assert values["fleet_monthly_cpu_seconds after "] == pytest.approx(300)
    assert values["fleet_flagged_models slower"] == values["fleet_flagged_models pinned"] == 1
    assert {key.split()[1] for key in values if key.startswith("model_size")} == {'big"', "slow"}
    recorder.ended(run_of(done("other")))
    assert "graphmill_model_size_bytes{" not in exposed(families)


@pytest.mark.parametrize("login", ["me:s3cret", "me:s3@cret", "me:s3/c#r?et", "s3cret", ":s3 cret"])
@pytest.mark.parametrize(
    "form", ["http://{}@127.0.0.1:9", "{}@127.0.0.1:9", "ftp://{}@x", "{}@x:y"]
)
def test_a_pushgateways_password_reaches_no_message(fleet, tmp_path, caplog, login, form):
    job = fleet.job_file(metrics={"pushgateway": form.format(login)})
    try:
        outlets = load_job(job).metrics
    except ConfigError as error:
        said = str(error)
    else:
        with export.exporting(outlets, "night"):
            said = repr(outlets)
        assert "metrics did not reach http://127.0.0.1:9" in caplog.text
    assert "s3" not in (said + caplog.text).replace(str(tmp_path), "")


def test_a_stopped_run_is_not_a_finished_one():
    families, recorder = recorded(done("a"))
    recorder.ended(run_of(failed("a"), at=1.9e9, stopped=True))
    values = parse(exposed(families))
    assert (values["last_run_timestamp_seconds"], values["runs_total stopped"]) == (1.8e9, 1)


def test_odd_names_of_plugin_metrics_and_fleets_spoil_nothing():
    odd = reporting(**{"jobs_total": 7, "job_duration_seconds_sum": 8, "a_b__": 1, "a-b é": 9})
    families, _ = recorded(done("a", passes=odd), fleet='a"b\\c\nd')
    values = parse(exposed(families))
    assert values["jobs_total done"] == 1
    assert values["plugin_jobs_total max"] == 7
    assert values["a_b__ max"] == 9
    families.forget('a"b\\c\nd')
    assert not parse(exposed(families))


def test_every_metric_is_documented():
    manual = (Path(__file__).parents[3] / "docs/operations.md").read_text()
    names = re.findall(r"# TYPE graphmill_(\w+)", exposed(Families()))
    assert len(names) > 20
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.slow
def test_promtool_accepts_the_names():
    require("promtool")
    text = exposed(recorded(*mixed_run())[0])
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_one_file_writes_its_metrics(fleet, tmp_path):
    file = tmp_path / "new folder/run.prom"
    arguments = ["optimize", fleet.add("a"), "-o", tmp_path / "a.onnx", "--metrics-file", file]
    assert CliRunner().invoke(main, [*map(str, arguments)]).exit_code == 0
    values = parse(file.read_text())
    assert (values["jobs_total done"], values["nodes_total before"]) == (1, 4)
    assert values["nodes_total after"] < 4


def test_a_run_that_breaks_off_still_says_when_the_last_one_finished(fleet, tmp_path):
    save_run(f"{fleet.output}.graphmill", run_of(done("a")))
    job = fleet.job_file(chain=["fold"], metrics={"file": "run.prom"})  # it has no source
    assert CliRunner().invoke(main, ["run", str(job)]).exit_code == 2
    values = parse((tmp_path / "run.prom").read_text())
    assert (values["run_error"], values["last_run_timestamp_seconds"]) == (1, 1.8e9)


def test_a_run_of_some_models_describes_the_whole_fleet(fleet, tmp_path, local_executor):
    def published_and_failed(*words):
        CliRunner().invoke(main, ["run", str(job), *words], catch_exceptions=False)
        values = parse((tmp_path / "run.prom").read_text())
        return values["fleet_models unverified"], values["fleet_models failed"]

    job = fleet.job_file(verify=False, metrics={"file": "run.prom"})
    other = fleet.add("a")
    fleet.write("b.onnx", "truncated")
    assert published_and_failed() == (1, 1)
    fleet.add("b")
    assert published_and_failed("b.onnx") == (2, 0)
    other.unlink()
    assert published_and_failed("a.onnx", "--prune") == (1, 0)


def test_metrics_are_served_while_the_run_lasts():
    families, recorder = recorded()
    with serving("0", families.registry) as url:
        assert url.startswith("http://127.0.0.1:")
        recorder.queue_changed(5, 2, 30.0)
        values = parse(urllib.request.urlopen(f"{url}/metrics").read().decode())
    assert (values["queued_jobs"], values["running_jobs"]) == (5, 2)
    assert values["queue_oldest_age_seconds"] == 30


def test_outages_are_warnings(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(export, "DEADLINE_S", 0.2)
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        gateway, file = f"me:hunter22@127.0.0.1:{port}", str(tmp_path / "file/run.prom")
        with export.exporting(Outlets(file=file, pushgateway=gateway, listen=str(port)), "night"):
            pass
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 3
    assert "hunter22" not in caplog.text


def test_a_push_replaces_the_gateways_figures_only_if_it_knows_the_last_run():
    requests = []

    class Gateway(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            login = base64.b64decode(self.headers["Authorization"].split()[1])
            requests.append((self.command, self.path, login))
            self.send_response(200)
            self.end_headers()

        do_POST = do_PUT

    with TCPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        outlets = Outlets(pushgateway=f"http://me:p%40ss@127.0.0.1:{server.server_address[1]}")
        with export.exporting(outlets, "night") as recorder:
            recorder.ended(run_of())
        with export.exporting(outlets, "night"):
            pass
        server.shutdown()
    path = "/metrics/job/graphmill/fleet/night"
    assert requests == [("PUT", path, b"me:p@ss"), ("POST", path, b"me:p@ss")]


@pytest.mark.parametrize(
    ("text", "host"),
    [("80", "127.0.0.1"), (":80", "127.0.0.1"), ("0.0.0.0:80", "0.0.0.0"), ("[::1]:80", "::1")],
)
def test_addresses(text, host):
    assert split_address(text) == (host, 80)


@pytest.mark.parametrize(
    "flags",
    [
        ("--metrics-listen", "99999"),
        ("--metrics-listen", "localhost"),
        ("--pushgateway", "ftp://127.0.0.1"),
        ("--pushgateway", "127.0.0.1:port"),
        ("--metrics-file", "s3://bucket/run.prom"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_work(fleet, tmp_path, flags):
    arguments = ["optimize", str(fleet.add("a")), "-o", str(tmp_path / "a.onnx"), *flags]
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, (tmp_path / "a.onnx").exists()) == (2, False)
    assert "metrics." in result.output
