import json
import os
import re
import signal
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack

import psutil
import pytest
from click.testing import CliRunner

from graphmill.jobs.cli import main
from graphmill.jobs.service.schedule import child, turns
from graphmill.jobs.service.schedule import scheduler as scheduling
from graphmill.jobs.service.schedule.scheduler import keep_schedules
from graphmill.jobs.spec.jobfile import load_job
from graphmill.jobs.state import claim
from graphmill.jobs.state.queue import Queue
from graphmill.jobs.state.runs import amend_last_run, last_runs, save_run
from tests.jobs.fleet import wait_for
from tests.jobs.results import done, failed, run_of

EVERY_SECOND, NEVER_SOON = "* * * * * *", "0 0 29 2 *"


class Scheduler:
    def __init__(self, files, stack, log):
        self._stop, earlier = threading.Event(), len(log)
        arguments = (files, "0", None, self._stop)
        self._thread = threading.Thread(target=keep_schedules, args=arguments)
        self._thread.start()
        stack.callback(self.close)
        self._url = wait_for(lambda: re.search(r"serving (\S+)/metrics", str(log[earlier:])))[1]

    def get(self, path):
        return urllib.request.urlopen(self._url + path, timeout=120).read().decode()

    def jobs(self):
        return json.loads(self.get("/healthz"))["jobs"]

    def close(self):
        self._stop.set()
        self._thread.join()


@pytest.fixture
def schedule(monkeypatch):
    monkeypatch.setattr(scheduling, "_POLL_S", 0.05)
    monkeypatch.setattr(turns, "_IDLE_LOOK_S", 0.05)
    monkeypatch.setattr(turns, "_FIRST_LOOK_S", 0.05)
    log = []  # pytest's capture loses what another thread writes while it is read
    monkeypatch.setattr(scheduling, "say", log.append)
    with ExitStack() as stack:
        yield lambda *files: Scheduler(files, stack, log)


@pytest.fixture
def runs(monkeypatch):
    """The jobs that were started. Each run lasts while `runs.hold` is set."""

    class Runs(list):
        hold = False

    def run_apart(job, observers, should_stop):
        started.append(job)
        wait_for(lambda: not started.hold or should_stop())
        return not started.hold

    started = Runs()
    monkeypatch.setattr(scheduling, "run_apart", run_apart)
    return started


def write_job(path, schedule=EVERY_SECOND, more=""):
    partial = path.with_suffix(".partial")
    partial.write_text(f"sources: in\noutput: {path.stem}\nschedule: '{schedule}'\n{more}")
    return partial.replace(path)


def test_changed_files_are_taken_up_and_bad_ones_survived(tmp_path, runs, schedule):
    good, late = write_job(tmp_path / "good.yaml"), tmp_path / "late.yaml"
    scheduler = schedule(good, late)
    assert "No such file" in scheduler.jobs()[1]["error"]
    write_job(good, more="workers: 7")
    wait_for(lambda: runs and runs[-1].workers == 7)

    write_job(good, more="workres: 8")
    wait_for(lambda: 'job_file_error{fleet="good"} 1' in scheduler.get("/metrics"))
    assert "good.yaml:4" in scheduler.jobs()[0]["error"]
    runs.clear()
    assert wait_for(lambda: runs)[0].workers == 7

    write_job(late)
    wait_for(lambda: any(job.output.endswith("late") for job in runs))
    assert "late.yaml" not in scheduler.get("/metrics")


def test_two_files_may_not_share_a_name(tmp_path, runs, schedule):
    files = [write_job(tmp_path / f"{n}.yaml", NEVER_SOON, "name: same") for n in "ab"]
    first, second = schedule(*files).jobs()
    assert first["error"] is None
    assert "give each a `name`" in second["error"]


def test_a_second_scheduler_waits_and_takes_up_an_interrupted_run(tmp_path, runs, schedule):
    runs.hold = True
    file = write_job(tmp_path / "job.yaml")
    first = schedule(file)
    wait_for(lambda: runs)
    second = schedule(file)
    wait_for(lambda: second.jobs()[0]["next_run"])
    write_job(file, NEVER_SOON)
    wait_for(lambda: "-02-29" in (second.jobs()[0]["next_run"] or ""))
    assert (len(runs), first.jobs()[0]["running"], second.jobs()[0]["running"]) == (1, True, False)
    first.close()
    wait_for(lambda: second.jobs()[0]["running"] and len(runs) == 2)


def test_a_run_whose_claim_cannot_be_renewed_is_stopped(tmp_path, runs, schedule, monkeypatch):
    monkeypatch.setattr(scheduling, "_UNRENEWED_S", 0.01)
    runs.hold = True
    schedule(write_job(tmp_path / "job.yaml"))
    wait_for(lambda: len(runs) > 1)


def test_a_run_stops_when_another_scheduler_has_taken_it(tmp_path, runs, schedule, monkeypatch):
    monkeypatch.setattr(claim, "RENEW_S", 0.05)
    runs.hold = True
    scheduler = schedule(write_job(tmp_path / "job.yaml"))
    wait_for(lambda: runs)
    queue = Queue(str(tmp_path / "job.graphmill/schedule"))
    wait_for(lambda: queue.advance(queue.get("job"), host="another"))
    wait_for(lambda: not scheduler.jobs()[0]["running"])
    assert len(runs) == 1


def test_the_last_run_is_shown_whoever_made_it(tmp_path, runs, schedule):
    state = str(tmp_path / "job.graphmill")
    save_run(state, run_of(failed("a")))
    scheduler = schedule(write_job(tmp_path / "job.yaml", NEVER_SOON))
    wait_for(lambda: 'fleet_new_failures{fleet="job"} 1' in scheduler.get("/metrics"))
    save_run(state, run_of(done("a"), at=1.9e9))
    wait_for(lambda: 'fleet_new_failures{fleet="job"} 0' in scheduler.get("/metrics"))
    amend_last_run(state, [failed("b")])
    wait_for(lambda: 'fleet_new_failures{fleet="job"} 1' in scheduler.get("/metrics"))
    assert not runs


@pytest.mark.parametrize("times", [NEVER_SOON, EVERY_SECOND])
def test_the_first_scrape_has_the_last_run(times, tmp_path, runs, schedule, monkeypatch):
    def slow_last_runs(*arguments):
        time.sleep(0.5)
        return last_runs(*arguments)

    monkeypatch.setattr(scheduling, "last_runs", slow_last_runs)
    monkeypatch.setattr(scheduling, "_STARTUP_S", 3600)
    runs.hold = True
    state = str(tmp_path / "job.graphmill")
    save_run(state, run_of(failed("a")))
    queue = Queue(f"{state}/schedule")
    queue.advance(queue.get("job"), state="finished", queued_at=time.time() - 2)
    scheduler = schedule(write_job(tmp_path / "job.yaml", times))
    assert 'fleet_new_failures{fleet="job"} 1' in scheduler.get("/metrics")


def test_a_state_that_does_not_answer_holds_up_no_scrape(tmp_path, runs, schedule, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(scheduling, "last_runs", lambda *_: answered.wait() and [])
    monkeypatch.setattr(scheduling, "_STARTUP_S", 0.1)
    scheduler = schedule(write_job(tmp_path / "job.yaml", NEVER_SOON))
    try:
        assert 'job_file_error{fleet="job"} 0' in scheduler.get("/metrics")
    finally:
        answered.set()


def test_an_unusable_state_is_reported_and_outlasted(tmp_path, runs, schedule):
    (tmp_path / "job.graphmill").touch()
    scheduler = schedule(write_job(tmp_path / "job.yaml"))
    wait_for(lambda: 'run_error{fleet="job"} 1' in scheduler.get("/metrics"))
    (tmp_path / "job.graphmill").unlink()
    wait_for(lambda: runs)


def test_a_stuck_scheduler_is_unhealthy(tmp_path, runs, schedule, monkeypatch):
    scheduler = schedule(write_job(tmp_path / "job.yaml", NEVER_SOON))
    monkeypatch.setattr(scheduling, "_STUCK_S", 0)
    with pytest.raises(urllib.error.HTTPError, match="503"):
        scheduler.jobs()


def test_a_real_run_that_breaks_off_is_counted_and_retried_later(tmp_path, schedule):
    scheduler = schedule(write_job(tmp_path / "job.yaml"))  # it has no source
    counted = r'runs_total{fleet="job",result="error"} [1-9]'
    wait_for(lambda: re.search(counted, scheduler.get("/metrics")))
    assert scheduler.jobs()[0]["alive"]


def test_a_run_whose_process_is_killed_has_broken_off(tmp_path):
    def kill_child():
        for process in psutil.Process().children():
            if process.status() != psutil.STATUS_ZOMBIE and child.__name__ in process.cmdline():
                os.kill(process.pid, signal.SIGKILL)
        return False

    with pytest.raises(child.RunFailed, match="status -9"):
        child.run_apart(load_job(write_job(tmp_path / "job.yaml")), [], kill_child)


def test_without_any_usable_file_the_command_says_why(tmp_path):
    (file := tmp_path / "job.yaml").write_text("sources: in\noutput: out\n")
    result = CliRunner().invoke(main, ["schedule", str(file)])
    assert result.exit_code == 2
    assert "`schedule` is missing" in result.output
