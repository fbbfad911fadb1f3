import csv
import json

import pytest
from click.testing import CliRunner

from graphmill.engine.result import (
    Blame,
    Judgement,
    OperatorTimes,
    PassReport,
    PipelineResult,
    RouteResult,
)
from graphmill.jobs.cli import main
from graphmill.jobs.report.fleet import fleet_of
from graphmill.jobs.report.plot import plot_of
from graphmill.jobs.report.sections import sections_of
from graphmill.jobs.service.monitoring import monitoring
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.runs import save_run
from tests.jobs.results import cached, done, failed, measured, run_of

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
        (done("m", **UNVERIFIED, published="source"), "unchanged"),
        (done("m", needs_samples="bring 64"), "short_of_samples"),
        (measured("m", 1, 2), "slower"),
        (measured("m", 1, 1.02), None),
        (measured("m", 2, 1, loss=0.004), None),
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
        PassReport(name="plan", metrics={"arena_bytes": 64, "arena_unplanned_tensors": n})
        for n in (0, 9)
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
    [((), "no finished run"), (("-o", "r.pdf"), "ends in .html"), (("--json",), "no finished run")],
)
def test_wrong_calls(tmp_path, flags, message):
    result = report(tmp_path / "out", *flags)
    assert result.exit_code == 2
    assert message in result.output


def savings_run():
    return run_of(
        measured("fast", 0.04, 0.01, loss=0.004, requests_per_day=1_200_000),
        measured("noisy", 0.01, 0.005, noise=0.6, requests_per_day=120_000),
        measured("web/fast", 0.04, 0.02, variant="web", pinned=True),
        done("blind", **UNVERIFIED, published="source", verification_reason="no input runs"),
        failed("bad"),
    )


def test_savings_are_summed_by_variant_and_noise_is_no_saving(tmp_path):
    save_run(f"{tmp_path}/out.graphmill", savings_run())
    plain, web = json.loads(report(tmp_path / "out", "--json").stdout)["savings"]
    assert plain["cpu_s"] == pytest.approx({"models": 2, "before": 0.05, "after": 0.02})
    assert plain["monthly_cpu_hours"] == pytest.approx({"models": 2, "before": 410, "after": 110})
    assert plain["size_bytes"] == {"models": 3, "before": 6000, "after": 4500}
    assert (web["variant"], web["peak_bytes"]["after"]) == ("web", 150e6)


def test_without_a_file_the_summary_is_printed_with_savings_first(tmp_path):
    save_run(f"{tmp_path}/out.graphmill", savings_run())
    text = " ".join(report(tmp_path / "out").stdout.split())
    parts = [
        "fast 40 ms -> 10 ms 4.00x",
        "noisy 10 ms -> 10 ms the same",
        "CPU hours a month, over 2 models: 410 -> 110 (-73.2%)",
        "unchanged: blind: no input runs",
        "pinned: web/fast",
        "NEW: bad failed",
    ]
    assert sorted(parts, key=text.index) == parts


def test_a_report_needs_no_working_directory(tmp_path, monkeypatch):
    """Ray replaces a job's working directory when a second node on its host starts a task."""
    save_run(f"{tmp_path}/out.graphmill", savings_run())
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert "Finished in" in report(tmp_path / "out").stdout
    report(tmp_path / "out", "-o", tmp_path / "report.html")
    assert "web/fast" in (tmp_path / "report.html").read_text()


def test_a_run_with_its_clock_ahead_does_not_freeze_the_report(tmp_path):
    for name, at in [("ahead", 4e9), ("next", 1.8e9), ("last", 1.8e9 + 1)]:
        save_run(f"{tmp_path}/out.graphmill", run_of(done(name), at=at))
        assert json.loads(report(tmp_path / "out", "--json").stdout)["models"][0]["name"] == name


def test_a_report_that_cannot_be_written_fails_the_run(fleet, local_executor, tmp_path):
    fleet.add("a")
    (tmp_path / "file").touch()
    job = fleet.job_file(report=f"{tmp_path}/file/report.html")
    ended = CliRunner().invoke(main, ["run", str(job), "--json"])
    assert ended.exit_code == 1 and "report.html was not written" in ended.stderr
    assert json.loads(ended.stdout)["savings"][0]["size_bytes"]["models"] == 1
    assert (fleet.output / "a.onnx").exists()


def test_a_models_details_show_each_size_and_where_the_time_goes():
    model = measured("m", 2, 1)
    model.cost.other_sizes = [measured("m", 1, 2).cost.timing]
    model.cost.other_sizes[0].workload = "large sample"
    seconds = {"before_s": {"MatMul": 3, "Add": 1}, "after_s": {"QGemm": 1.5, "Add": 1}}
    shares = {"matrix_share_before": 0.75, "matrix_share_after": 0.6}
    model.cost.profiles = [OperatorTimes(workload="sample", **seconds, **shares)]
    [entry] = fleet_of(run_of(model), None).entries
    sections = {section["title"]: section for section in sections_of(entry, None)}
    assert entry.problem[0] == "slower" and "For a large sample" in dict(sections[""]["facts"])
    assert sections["Where the time goes"]["tables"][0][1:] == [
        ["In matrix products", "75%", "60%"],
        ["MatMul", "3 s", ""],
        ["QGemm", "", "1.5 s"],
        ["Add", "1 s", "1 s"],
    ]


def test_a_score_is_claimed_only_from_labels():
    labelled = {"metric": "F1", "score_lost": 0.00401}
    models = [
        measured("a", 2, 1, loss=0.004),
        measured("b", 2, 1, loss=0.004, more=labelled),
        measured("c", 2, 1, loss=0.004, more={"next_token_agreement": 0.964}),
    ]
    entries = fleet_of(run_of(*models), None).entries
    assert [entry.figures()["accuracy_lost"] for entry in entries] == [None, 0.00401, None]
    assert [entry.accuracy for entry in entries] == [
        "cosine 0.998",
        "F1 under 0.41% worse",
        "the same next token in 96.4% of the steps",
    ]


def test_the_table_and_the_plot_give_one_speed():
    entries = fleet_of(run_of(measured("noisy", 1.2, 1, noise=0.3, loss=0.005)), None).entries
    figures, plot = entries[0].figures(), plot_of(entries)
    assert (figures["speedup"], figures["latency_after_s"]) == (1, 1.2)
    assert (plot.points[0].y, plot.points[0].text) == (plot.unchanged_y, "1.00x, cosine 0.9975")


def test_a_run_of_lossy_results_does_not_end_as_if_none_was_checked(tmp_path):
    save_run(f"{tmp_path}/out.graphmill", run_of(*(measured(n, 2, 1, loss=0.004) for n in "ab")))
    ending = report(tmp_path / "out").output.splitlines()[-1]
    assert "2 within the accuracy budget" in ending and "verified" not in ending


def test_a_pipeline_counts_once_by_its_first_route(tmp_path):
    request = measured("", 0.3, 0.1).cost.timing
    accuracy = Judgement(passed=True, evidence={"next_token_agreement": 0.97})
    sizes = {"bytes_before": 4000, "bytes_after": 1000, "accuracy": accuracy, "timing": request}
    routes = [RouteResult(files=["encoder", decoder], **sizes) for decoder in ("merged", "split")]
    pipeline = PipelineResult(id="p", routes=routes)
    models = [measured(f"t5/{n}", 2, 1, pipeline=pipeline) for n in ("encoder", "merged", "split")]
    (savings,) = fleet_of(run_of(*models), None).savings
    assert (savings.cpu_s.models, savings.cpu_s.before, savings.size_bytes.after) == (1, 0.3, 1000)
    assert savings.peak_bytes.before == 2 * models[0].cost.peak_bytes_before
    save_run(f"{tmp_path}/out.graphmill", run_of(*models))
    lines = "t5/encoder + split, for a whole request:\n  CPU time 300 ms -> 100 ms (3.00x"
    assert lines in report(tmp_path / "out").output
