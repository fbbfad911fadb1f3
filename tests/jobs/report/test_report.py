import csv
import json

import pytest
from click.testing import CliRunner

from graphmill.engine.result import Blame, PassReport
from graphmill.jobs.cli import main
from graphmill.jobs.report.fleet import fleet_of
from graphmill.jobs.service.monitoring import monitoring
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.runs import save_run
from tests.jobs.results import cached, done, failed, run_of

UNVERIFIED = {"verification": "unverified"}


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)])


@pytest.mark.parametrize(
    ("before", "now", "change"),
    [
        (None, done("m"), "new"),
        (None, failed("m"), "newly failed"),
        (done("m"), cached("m"), None),
        (done("m"), done("m"), None),
        (done("m"), failed("m"), "newly failed"),
        (failed("m"), failed("m", known=True), None),
        (failed("m"), failed("m", "timeout"), "fails differently"),
        (failed("m"), done("m"), "fixed"),
        (done("m"), done("m", **UNVERIFIED), "no longer verified"),
        (done("m", **UNVERIFIED), done("m"), "now verified"),
        (done("m"), done("m", digest="other"), "source changed"),
        (done("m"), done("m", bytes_after=1), "result changed"),
    ],
)
def test_changes(before, now, change):
    fleet = fleet_of(run_of(now), run_of(done("old"), *filter(None, [before])))
    assert (fleet.entries[0].change, fleet.gone) == (change, ["old"])


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (done("m"), None),
        (failed("m", "timeout"), "timeout"),
        (done("m", **UNVERIFIED, coverage=None), "not_checked"),
        (done("m", **UNVERIFIED, coverage=0.0), "not_comparable"),
        (done("m", passes=[PassReport(name="fold", error="oops")]), "rolled_back"),
        (done("m", blamed=[Blame(pass_name="p", plugin="p", value="y", reason="")]), "wrong_rule"),
    ],
)
def test_problems(model, kind):
    problem = fleet_of(run_of(model), None).entries[0].problem
    assert (problem and problem[0]) == kind


def test_json_has_the_worst_first_and_totals_of_what_was_published(tmp_path):
    wrong = failed("z", "verification", nodes_before=500, nodes_after=1)
    save_run(f"{tmp_path}/out.graphmill", run_of(done("a"), cached("b", **UNVERIFIED), wrong))
    document = json.loads(report(tmp_path / "out", "--json").stdout)
    assert [model["name"] for model in document["models"]] == ["z", "b", "a"]
    assert "skip" in document["models"][0]["remedy"]
    assert (document["totals"]["nodes_before"], document["totals"]["nodes_after"]) == (20, 12)


def test_a_job_file_gives_the_name_and_a_partial_arena_is_no_figure(tmp_path):
    plans = [
        PassReport(name="inplace", details={"arena_bytes": 64, "unplanned": n}) for n in (0, 9)
    ]
    models = done("a", passes=plans[:1]), done("b", passes=plans[1:])
    save_run(f"{tmp_path}/out.graphmill", run_of(*models))
    (tmp_path / "job.yaml").write_text("name: night\nsources: in\noutput: out\n")
    document = json.loads(report(tmp_path / "job.yaml", "--json").stdout)
    assert document["name"] == "night"
    assert [model["arena_bytes"] for model in document["models"]] == [64, None]


def test_csv_cells_stay_text(tmp_path):
    names = ["=1+1", " @SUM(A1)", "-2", '+a,"b";c', "\t=x", "line\nbreak", "modèle"]
    save_run(f"{tmp_path}/out.graphmill", run_of(*(failed(n, error=n) for n in names), done("z")))
    assert report(tmp_path / "out", "-o", tmp_path / "new/r.CSV").exit_code == 0
    with (tmp_path / "new/r.CSV").open(encoding="utf-8-sig", newline="") as file:
        *rows, last = csv.DictReader(file)
    safe = {"'=1+1", "' @SUM(A1)", "'-2", '\'+a,"b";c', "\\t=x", "line\\nbreak", "modèle"}
    assert {row["name"] for row in rows} == {row["message"] for row in rows} == safe
    assert (last["nodes_after"], last["arena_bytes"]) == ("6", "")


def test_a_job_may_ask_for_the_report_after_each_run(tmp_path):
    job = Job(sources="in", output=f"{tmp_path}/out", name="night", report=f"{tmp_path}/r.html")
    save_run(f"{tmp_path}/out.graphmill", run := run_of(done("a")))
    with monitoring(job) as (writer,):
        writer.ended(run)
    assert "<h1>night</h1>" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [((), "-o report.html"), (("-o", "r.pdf"), "ends in .html"), (("--json",), "no finished run")],
)
def test_wrong_calls(tmp_path, flags, message):
    result = report(tmp_path / "out", *flags)
    assert result.exit_code == 2
    assert message in result.output
