"""Ranks on the real transport, as threads of this process."""

import json
import shutil
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
from click.testing import CliRunner

from graphmill.engine import ModelError
from graphmill.jobs.cli import main
from graphmill.plugins.layout import serve_sharded
from graphmill.plugins.layout.executor import Rank
from graphmill.plugins.layout.options import LayoutOptions
from graphmill.plugins.layout.serving import measure
from graphmill.plugins.layout.serving.transport import Mailbox
from tests.jobs.fleet import wait_for
from tests.plugins.layout import rig


class Threads:
    """Both a `StartWorkers` and the `Workers` that it starts."""

    def __init__(self, folder, host="127.0.0.1"):
        self.folder, self.host, self.serving = folder, host, {}

    @contextmanager
    def __call__(self, kind, count, **_):
        self.workers = [kind("127.0.0.1", Path(mkdtemp(dir=self.folder))) for _ in range(count)]
        with ThreadPoolExecutor(2 * count) as self.pool:
            try:
                yield self
            finally:
                if self.host is None:  # Ray would end the processes
                    self.workers[0]._relay.stop()

    def submit(self, index, method, *arguments):
        call = self.pool.submit(getattr(self.workers[index], method), *arguments)
        if method != "serve":
            return call
        watched = self.serving[index] = Future()  # which a test can fail
        call.add_done_callback(lambda _: watched.done() or watched.set_result(None))
        return watched


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("small"), rig.transformer(layers=1)
    assert rig.shard(folder, model, mesh="x=3").status == "done"
    np.savez(folder / "in.npz", **rig.feeds_for(model, batch=1, length=128))
    return folder, model


def test_all_that_a_session_takes_or_gives_arrives_as_it_was():
    rng = np.random.default_rng(0)
    message = {
        "strided": rng.normal(size=(5, 7)).T[::2],
        "large": rng.integers(0, 255, 3 << 20).astype(np.uint8),
        "scalar": np.array(1.5, np.float16),
        "empty": np.zeros((0, 3), np.int64),
        "flags": np.array([True, False]),
        "words": np.array([["a", "naïve\0"]], object),
        "sequence": [np.arange(3), np.arange(2.0)],
        "maps": [{3: 0.25, 7: 0.75}, {"buffer": 1.0}],
        "absent": None,
    }
    with Mailbox("127.0.0.1", "secret") as first, Mailbox("127.0.0.1", "secret") as second:
        first.send(second.address, message)
        got = wait_for(lambda: first.receive(0) or second.receive(0), 30)  # the first must send on
    np.testing.assert_equal(got, message)
    for name, array in message.items():
        if isinstance(array, np.ndarray):
            assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype)
            assert got[name].flags.writeable and got[name].flags.aligned


def test_two_that_send_more_than_the_kernel_holds_do_not_wait_for_each_other():
    pieces = [np.full(1 << 13, n, np.float32) for n in range(1100)]

    def exchange(own, other):
        own.send(other.address, pieces)
        got = None
        while got is None or own.is_sending:
            got = own.await_peer() or got
        return got

    with (
        Mailbox("127.0.0.1", "secret") as first,
        Mailbox("127.0.0.1", "secret") as second,
        ThreadPoolExecutor(2) as pool,
    ):
        for got in pool.map(exchange, (first, second), (second, first), timeout=60):
            np.testing.assert_array_equal(got, pieces)


def test_a_message_to_a_mailbox_that_is_gone_is_dropped():
    with Mailbox("127.0.0.1", "secret") as gone:
        pass
    with Mailbox("127.0.0.1", "secret") as sender:
        sender.send(gone.address, "hello")
        assert sender.receive(0.1) is None and not sender.is_sending


def test_only_those_who_know_the_secret_are_heard():
    with (
        Mailbox("127.0.0.1", "secret") as inbox,
        Mailbox("127.0.0.1", "other") as stranger,
        Mailbox("127.0.0.1", "secret") as friend,
        socket.create_connection(inbox.address) as plain,
    ):
        plain.sendall(5 * ((11).to_bytes(8) + b'"no secret"'))
        stranger.send(inbox.address, "wrong secret")
        assert inbox.receive(0.5) is None
        friend.send(inbox.address, "right secret")
        assert inbox.receive(30) == "right secret"
        assert inbox.receive(0.1) is None


@pytest.mark.parametrize("host", ["127.0.0.1", None], ids=["directly", "through rank 0"])
def test_answers_hold_across_sizes_and_after_a_failed_run(small, tmp_path, host):
    folder, model = small
    cases = [rig.feeds_for(model, batch=b, length=n) for b, n in ((1, 1), (5, 7), (5, 7), (2, 40))]
    cases[2]["ids"] += 9
    with serve_sharded(Threads(tmp_path, host), folder / "m.sharded") as sharded:
        answers = [sharded.run(feeds) for feeds in cases[:2]]
        with pytest.raises(ModelError, match=r"rank \d: .*out of data bounds"):
            sharded.run({"ids": cases[0]["ids"] + 1000})
        with ThreadPoolExecutor(2) as callers:
            answers += callers.map(sharded.run, cases[2:])
    for feeds, got in zip(cases, answers, strict=True):  # later runs left the earlier ones alone
        rig.assert_close(got, rig.unsharded(model, feeds))


def test_a_silent_rank_times_out_and_a_lost_one_is_named(small, tmp_path, monkeypatch):
    folder, model = small
    awake, run, workers = threading.Event(), Rank.run, Threads(tmp_path)

    def sleepy(rank, *arguments):
        assert rank.rank != 1 or awake.wait(60)
        return run(rank, *arguments)

    monkeypatch.setattr(Rank, "run", sleepy)
    late, feeds = rig.feeds_for(model, batch=2), rig.feeds_for(model)
    with serve_sharded(workers, folder / "m.sharded", timeout_s=5) as sharded:
        with pytest.raises(TimeoutError, match=r"rank .*1.* did not answer within 5 s"):
            sharded.run(late)
        awake.set()
        rig.assert_close(sharded.run(feeds), rig.unsharded(model, feeds))
        awake.clear()
        threading.Timer(0.05, workers.serving[1].set_exception, [ConnectionError("died")]).start()
        with pytest.raises(ConnectionError, match=r"rank 1 was lost \(died\)"):
            sharded.run(feeds)
        awake.set()


def test_a_lost_relay_is_named(small, tmp_path):
    def lost(*_):
        raise ConnectionError("died")

    folder, model = small
    with serve_sharded(workers := Threads(tmp_path, None), folder / "m.sharded") as sharded:
        workers.workers[0].relay = lost
        with pytest.raises(ConnectionError, match=r"rank 0 was lost \(died\)"):
            sharded.run(rig.feeds_for(model))


def invoke(workers, *words):
    return CliRunner().invoke(main, list(map(str, words)), obj=workers)


def test_the_command_writes_outputs_and_times_the_plan(small, tmp_path):
    folder, model = small
    call = ("run-sharded", folder / "m.sharded", "--inputs", folder / "in.npz", "--measure")
    result = invoke(Threads(tmp_path), *call, "-o", tmp_path / "out.npz")
    expected = rig.unsharded(model, dict(np.load(folder / "in.npz")))
    rig.assert_close(dict(np.load(tmp_path / "out.npz")), expected)
    ranks, one, three = result.stdout.splitlines()
    predicted_s = json.loads((folder / "m.sharded/plan.json").read_text())["predicted_s"]
    assert ranks.startswith("3 ranks of 1 thread") and ranks.endswith("%)")
    assert f"predicted {predicted_s * 1e3:.2f} ms" in ranks
    assert one.startswith("one session of 1 thread ") and "of 3 threads" in three


def test_wrong_calls_are_refused_before_the_ranks_start(small, tmp_path):
    def refusal(folder, inputs, output=tmp_path / "out.npz"):
        result = invoke(pytest.fail, "run-sharded", folder, "--inputs", inputs, "-o", output)
        return f"{result.exit_code} {result.stderr}"

    sharded, good, bad = small[0] / "m.sharded", small[0] / "in.npz", tmp_path / "bad.npz"
    assert refusal(tmp_path, good).startswith("2 Error: cannot read")
    assert "holds the inputs" in refusal(sharded, good, good)
    bad.write_text("ids")
    assert f"{bad} cannot be read: it is not an .npz file" in refusal(sharded, bad)
    np.savez(bad, ids=np.zeros((1, 2)))
    assert f"{bad}: input 'ids' must be an array of int64" in refusal(sharded, bad)
    broken = shutil.copytree(sharded, tmp_path / "m.sharded")
    (broken / "rank1/stage1.onnx").unlink()
    assert refusal(broken, good).startswith(f"1 Error: {broken}/rank1/stage1.onnx is missing")


def test_measured_figures_are_options_of_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "_STAGES", 2)
    monkeypatch.setattr(measure, "_PROBE_REPEATS", 2)
    words = invoke(Threads(tmp_path), "measure-ranks").stdout.split()
    assert set(words[::2]) == {"--set"}
    given = dict(word.removeprefix("layout.").split("=") for word in words[1::2])
    options = LayoutOptions(devices=2, **given)
    assert options.has_figures and options.goal == "time"
    assert 1e7 < options.flops < 1e13 and 1e-6 < options.link_latency_s < 1
    as_json = json.loads(invoke(Threads(tmp_path), "measure-ranks", "--json").stdout)
    assert as_json.keys() == given.keys()
