import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from graphmill.engine.errors import ConfigError
from graphmill.jobs.state import claim as claim_module
from graphmill.jobs.state.claim import ClaimLost, claimed
from graphmill.jobs.state.queue import Queue
from tests.jobs.fleet import wait_for


@pytest.fixture
def queue(tmp_path):
    return Queue(str(tmp_path))


def test_racing_writers_lose_no_update(queue):
    def add(times):
        while times:
            record = queue.get("m")
            times -= bool(queue.advance(record, attempts=record.attempts + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, [50] * 4))
    # One that is overtaken at once may think that it lost, and go again; none is overwritten.
    assert queue.get("m").attempts == queue.get("m").number >= 200


def test_only_the_latest_record_can_be_advanced(queue):
    rng, history = random.Random(0), [queue.get("m")]
    for _ in range(200):
        record = rng.choice(history[-4:])
        new = queue.advance(record, attempts=len(history))
        assert (new is not None) == (record is history[-1])
        history += [new] if new else []
        assert queue.get("m") == history[-1]
    assert len(queue.store.list()) == 1


def test_a_damaged_record_is_written_over_and_a_newer_one_is_not(queue, tmp_path):
    queue.enqueue(queue.get("m"))
    next(tmp_path.rglob("*.json")).write_bytes(b"")
    assert queue.records() == {}
    assert queue.enqueue(queue.get("m")).number == 2
    next(tmp_path.rglob("*.json")).write_bytes(b'{"version":4}')
    with pytest.raises(ConfigError, match="newer Graphmill"):
        queue.records()


def test_a_claim_renews_itself_until_another_takes_the_record(queue, monkeypatch):
    monkeypatch.setattr(claim_module, "RENEW_S", 0.01)
    with claimed(queue, queue.get("m")) as claim:
        wait_for(lambda: queue.get("m").number > 3)
        claim.confirm()
        wait_for(lambda: queue.advance(queue.get("m"), state="cancelled"))
        with pytest.raises(ClaimLost):
            claim.confirm()
        with pytest.raises(ClaimLost):
            claim.advance(state="finished")
    assert queue.get("m").state == "cancelled"
