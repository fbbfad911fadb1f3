import random
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from graphmill.engine.errors import ConfigError
from graphmill.jobs.service.schedule.turns import ATTEMPTS, RETRY_S, Turns
from graphmill.jobs.spec.cron import next_firing
from graphmill.jobs.spec.job import Job
from graphmill.jobs.spec.jobfile import load_job
from graphmill.jobs.state.queue import CLAIM_S, Failure

DAY_S = 86400
MIDNIGHT = 20_000 * DAY_S


@pytest.fixture
def turns(tmp_path):
    """Each call is another scheduler, or a restart."""

    def make(schedule="0 2 * * *", timezone="UTC", **more):
        job = Job(sources="in", output=str(tmp_path / "out"), schedule=schedule, timezone=timezone)
        return Turns(job, **more)

    return make


def start(turns, now):
    record = turns.due(now)
    return record and turns.queue.advance(record, state="running", attempts=record.attempts + 1)


def fires(turns, now):
    record = start(turns, now)
    return bool(record and turns.queue.advance(record, state="finished"))


@pytest.mark.parametrize(
    ("zone", "first_day", "expected"),
    [
        ("Europe/Paris", "2027-03-27", ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]),
        ("Europe/Paris", "2027-10-30", ["30 02:30+0200", "31 02:30+0200", "01 02:30+0100"]),
        ("America/New_York", "2027-03-13", ["13 02:30-0500", "14 03:00-0400", "15 02:30-0400"]),
    ],
)
def test_a_daily_job_fires_once_a_day_across_clock_changes_and_restarts(
    turns, zone, first_day, expected
):
    begin = int(datetime.fromisoformat(first_day).replace(tzinfo=ZoneInfo(zone)).timestamp())
    ticks = range(begin, begin + 70 * 3600, 900)
    fired = [now for now in ticks if fires(turns("30 2 * * *", zone), now)]
    assert [f"{datetime.fromtimestamp(t, ZoneInfo(zone)):%d %H:%M%z}" for t in fired] == expected


def test_the_repeated_hour_fires_frequent_jobs_throughout_and_daily_ones_not_again():
    second_0210 = datetime.fromisoformat("2027-10-31T02:10+01:00").timestamp()
    assert next_firing("30 2 * * *", "Europe/Paris", second_0210) == second_0210 + DAY_S + 1200
    for now in range(int(second_0210) - 7200, int(second_0210) + 7200, 600):
        assert next_firing("*/10 * * * *", "Europe/Paris", now) == now + 600


def test_a_new_job_waits_for_its_time_and_missed_runs_are_made_up_once(turns):
    assert not fires(turns(), MIDNIGHT + 12 * 3600)
    later = MIDNIGHT + 5 * DAY_S + 12 * 3600
    assert [fires(turns(), later + n) for n in range(3)] == [True, False, False]


def test_a_clock_set_back_fires_nothing_twice(turns):
    hours = [1, 2, 1, 2, 3, 26]
    assert [h for h in hours if fires(turns(), MIDNIGHT + h * 3600)] == [2, 26]


def test_a_clock_that_was_years_ahead_does_not_silence_the_job(turns):
    assert not fires(turns(), MIDNIGHT + 4000 * DAY_S)
    assert [h for h in (1, 2, 3) if fires(turns(), MIDNIGHT + h * 3600)] == [2]


def test_racing_schedulers_with_skewed_clocks_fire_each_time_once(turns):
    rng, schedulers = random.Random(0), [(turns("0 * * * *"), skew) for skew in (0, 70, -200)]
    hours = []
    for now in range(MIDNIGHT + 600, MIDNIGHT + 6 * 3600 + 900, 120):
        looks = [(one, one.due(now + skew)) for one, skew in rng.sample(schedulers, 2)]
        for one, record in looks:  # both have looked before either claims
            if record and one.queue.advance(record, state="finished"):
                hours.append(round((now - MIDNIGHT) / 3600))
    assert hours == [1, 2, 3, 4, 5, 6]


def test_a_run_blocks_the_next_for_as_long_as_it_is_renewed(turns):
    clock = [0.0]
    owner, other = turns(), turns(monotonic=lambda: clock[0])
    owner.due(MIDNIGHT)
    record = start(owner, MIDNIGHT + 2 * 3600)
    for day in (1, 2, 3):
        assert other.due(MIDNIGHT + day * DAY_S + 3 * 3600) is None
        clock[0] += CLAIM_S
        record = owner.queue.advance(record)
    owner.queue.advance(record, state="finished")
    assert [fires(other, MIDNIGHT + 3 * DAY_S + 4 * 3600) for _ in range(2)] == [True, False]


def test_a_dead_schedulers_run_is_taken_over_but_not_for_ever(turns):
    clock, now = [0.0], MIDNIGHT + 2 * 3600
    one = turns(monotonic=lambda: clock[0])
    one.due(MIDNIGHT)
    starts = []
    for _ in range(20):
        starts += [clock[0]] if start(one, now) else []
        clock[0] += CLAIM_S / 2
    assert starts == [n * 1.5 * CLAIM_S for n in range(ATTEMPTS)]
    assert fires(one, now + DAY_S)


def test_an_outage_of_the_store_is_not_taken_for_a_dead_scheduler(turns):
    clock, now = [0.0], MIDNIGHT + 2 * 3600
    owner, other = turns(), turns(monotonic=lambda: clock[0])
    owner.due(MIDNIGHT)
    record = start(owner, now)
    assert other.due(now) is None
    clock[0] += 90  # the look is held up, and so are the owner's renewals
    assert other.due(now) is None
    owner.queue.renew(record)
    clock[0] += other.next_look_s(now)
    assert other.due(now) is None


def test_a_waiting_scheduler_looks_at_the_store_about_once_a_minute(turns):
    clock = [0.0]
    one, looks = turns(monotonic=lambda: clock[0]), 0
    while not one.due(MIDNIGHT + clock[0]):
        looks += 1
        clock[0] += one.next_look_s(MIDNIGHT + clock[0])
    assert (clock[0], looks) == (2 * 3600, 120)


def test_a_run_that_broke_off_is_tried_again_after_a_pause(turns):
    one = turns("0 0 29 2 *")
    one.due(MIDNIGHT - 4000 * DAY_S)
    record = start(one, datetime.now().timestamp())
    record = one.queue.advance(record, state="queued", setback=Failure(cause="io", error=""))
    assert one.due(record.updated_at + RETRY_S - 1) is None
    assert one.due(record.updated_at + RETRY_S).attempts == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("schedule: nightly", "schedule: wrong number of fields"),
        ("schedule: */5 * * * *", "needs quotes"),
        ("schedule: @daily", "needs quotes"),
        ("schedule: 0 25 * * *", "schedule: bad hour"),
        ("schedule: 0 0 30 2 *", "schedule: bad day-of-month"),
        ("timezone: Europe/Pariss", "did you mean 'Europe/Paris'"),
        ("timezone: +02:00", "such as Europe/Paris"),
        ("timezone: ../x", "unknown time zone"),
        ("timezone: Europe", "unknown time zone"),
        ("report: report.pdf", "report: expected a name that ends in .html"),
        ("metrics: {pushgatway: x}", "did you mean 'pushgateway'"),
    ],
)
def test_wrong_keys_are_named(tmp_path, line, message):
    (file := tmp_path / "job.yaml").write_text(f"sources: in\noutput: out\n{line}\n")
    with pytest.raises(ConfigError, match=f"job.yaml:3: .*{message}"):
        load_job(file, check_passes=False)
