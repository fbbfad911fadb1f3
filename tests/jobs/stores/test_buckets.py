"""Buckets on real servers, behind a proxy that breaks connections and changes answers."""

import json
import os
import random
from pathlib import Path

import pytest

from graphmill.engine.errors import ConfigError
from graphmill.jobs import run
from graphmill.jobs.state.queue import Queue, Record
from graphmill.jobs.stores import bucket, open_store
from tests.jobs.fleet import files_in
from tests.jobs.stores.servers import ON_SERVERS, S3_KEYS

pytestmark = pytest.mark.slow


@pytest.fixture(params=ON_SERVERS)
def served(request):
    return request.getfixturevalue(request.param)


def reopened(store):
    """The same place with a new client, which reads the environment and the limits again."""
    return type(store)(store.location)


def s3_client():
    import boto3

    return boto3.Session().client("s3")


@pytest.mark.parametrize("fault", ["reset before", "reset after", 503, 409])
def test_a_conditional_write_learns_its_outcome_after_a_fault(served, fault):
    store, proxy = served
    proxy.fail("PUT", fault, "claim")
    assert store.create("claim", b"ours")
    proxy.fail("PUT", fault, "claim")
    assert not store.create("claim", b"another's")
    assert (store.read("claim"), proxy.pending_faults) == (b"ours", 0)


def test_a_missing_file_is_still_missing_after_a_retry(served):
    store, proxy = served
    proxy.fail("GET", 503)
    with pytest.raises(FileNotFoundError):
        store.read("a")


def test_the_queue_survives_resets_of_every_kind_of_request(served):
    store, proxy = served
    queue, record, rng = Queue(store.location), Record(name="m.onnx"), random.Random(0)
    for _ in range(6):
        for method in ("PUT", "POST", "DELETE"):
            proxy.fail(method, rng.choice(["reset before", "reset after"]))
        proxy.fail("GET", rng.choice(["reset before", "reset after", "reset midway"]))
        record = queue.advance(record, attempts=record.attempts + 1)
    assert queue.get("m.onnx").attempts == 6
    assert len(store.list()) == 1


def test_a_job_runs_from_bucket_to_bucket_over_a_bad_link(served, fleet, local_executor):
    store, proxy = served
    fleet.add("a", data="a.data")
    fleet.add("sub/b")
    for name in files_in(fleet.source):
        store.put(f"in/{name}", fleet.source / name)
    rng = random.Random(0)
    for method in ("GET", "HEAD", "PUT", "POST", "DELETE") * 3:
        for part in ("/in", "/out/", "queue", "delete"):
            proxy.fail(method, rng.choice(["reset before", "reset after", 503]), part)
    job = fleet.job_file(sources=store.locate("in"), output=store.locate("out"))
    assert [(model.status, model.attempts) for model in run(job).models] == [("done", 1)] * 2
    assert [model.status for model in run(job).models] == ["cached"] * 2
    output = open_store(store.locate("out"))
    for name in output.list():
        output.fetch(name, fleet.output)
    fleet.assert_published("a", "sub/b")


def test_a_request_that_hangs_is_sent_again(served, monkeypatch):
    store, proxy = served
    monkeypatch.setattr(bucket, "SILENCE_S", 0.5)
    proxy.fail("PUT", "hang", "claim")
    assert reopened(store).create("claim", b"ours")


def test_an_outage_ends_in_an_error_at_the_stated_limit(served, monkeypatch):
    store, proxy = served
    monkeypatch.setattr(bucket, "OUTAGE_S", 0.3)
    proxy.fail("PUT", "reset before", times=1000)
    with pytest.raises(ConnectionError, match=store.location):
        reopened(store).create("claim", b"ours")


def test_a_server_that_ignores_if_none_match_is_refused_for_state_only(
    on_s3, fleet, local_executor
):
    store, proxy = on_s3
    proxy.ignores_if_none_match = True
    fleet.add("a")
    with pytest.raises(OSError, match="ignores conditional writes"):
        run(fleet.job_file(output=store.locate("out")))
    assert store.list() == {}
    run(fleet.job_file(output=store.locate("out"), state=str(fleet.folder / "state")))
    assert store.list().keys() == {"out/a.onnx"}


def test_the_server_is_probed_once(served):
    store, proxy = served
    store.create("a", b"1")
    proxy.requests.clear()
    store.create("b", b"2")
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("size_bytes", [100_000, 9 << 20])
def test_an_upload_may_take_longer_than_a_silence(served, monkeypatch, tmp_path, size_bytes):
    store, proxy = served
    content = random.Random(0).randbytes(size_bytes)
    (tmp_path / "m").write_bytes(content)
    monkeypatch.setattr(bucket, "SILENCE_S", 0.1)
    monkeypatch.setattr(bucket, "OUTAGE_S", 0)
    proxy.delay_s = 0.3
    reopened(store).put("m", tmp_path / "m", mark="ours")
    proxy.delay_s = 0
    assert (store.read("m"), store.mark("m")) == (content, "ours")


def test_a_long_download_resumes_after_each_break(served, monkeypatch, tmp_path):
    store, proxy = served
    content = random.Random(0).randbytes(12 << 20)
    (tmp_path / "m").write_bytes(content)
    store.put("m", tmp_path / "m")
    monkeypatch.setattr(bucket, "OUTAGE_S", 0)  # as if it had been under way for minutes
    proxy.fail("GET", "reset midway", times=2)
    assert reopened(store).fetch("m", tmp_path / "scratch").read_bytes() == content
    assert not proxy.pending_faults


@pytest.mark.parametrize("odd", ["a//b", "a/./b", "a/../b", "a\tb"])
def test_a_key_that_is_no_path_does_not_block_the_listing(on_s3, caplog, odd):
    store, proxy = on_s3
    placeholder = "a" + "Q" * (len(odd) - 2) + "b"  # this server would tidy the real key
    for name in ("-first", "a/c", "z 1+é", placeholder):
        store.create(name, b"content")
    expected = {name: entry for name, entry in store.list().items() if name != placeholder}
    proxy.rewrite = lambda content: content.replace(placeholder.encode(), odd.encode())
    assert store.list() == expected
    assert store.list(recursive=False).keys() == {"-first", "z 1+é"}
    assert repr(store.locate(odd)) in caplog.text


def test_azure_names_a_key_that_is_no_path(on_azure):
    store, proxy = on_azure
    store.create("aQQb", b"content")
    proxy.rewrite = lambda content: content.replace(b"aQQb", b"a//b")
    with pytest.raises(OSError, match=r"a//b.*rename or remove"):
        store.list()


def test_folder_markers_are_not_files(on_s3):
    store, proxy = on_s3
    root = store.location.removeprefix("s3://bucket/")
    for key in ("m/1Q", "m/empty"):
        s3_client().put_object(Bucket="bucket", Key=f"{root}/{key}", Body=b"")
    proxy.rewrite = lambda content: content.replace(b"m/1Q", b"m/1/")
    assert store.list().keys() == {"m/empty"}


@pytest.mark.parametrize("profile", ["default", "work"])
def test_credentials_and_endpoint_come_from_a_profile(on_s3, monkeypatch, profile):
    store, proxy = on_s3
    store.create("a", b"content")
    for name in (*S3_KEYS, "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    with pytest.raises(ConfigError, match="no AWS credentials"):
        reopened(store)

    keys = "".join(f"{name.lower()} = {value}\n" for name, value in S3_KEYS.items())
    section = profile if profile == "default" else f"profile {profile}"
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(f"[{profile}]\n{keys}")
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        f"[{section}]\nregion = eu-west-3\nendpoint_url = {proxy.url}\n"
    )
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", profile)
    signed_in = reopened(store)
    config = signed_in._store.config  # checked first, so that no request can leave this machine
    assert (config["endpoint"], config["region"]) == (proxy.url, "eu-west-3")
    assert signed_in.read("a") == b"content"


def test_a_login_that_cannot_be_renewed_is_explained(on_s3, monkeypatch, tmp_path):
    store, _ = on_s3
    for name in S3_KEYS:
        monkeypatch.delenv(name)
    login = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b"}
    (tmp_path / "login").write_text(json.dumps(login | {"Expiration": "2020-01-01T00:00:00Z"}))
    config = f"[default]\ncredential_process = cat {tmp_path}/login\n"
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(config)
    with pytest.raises(OSError, match="expired"):
        reopened(store).list()


def test_an_unknown_profile_is_named(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    with pytest.raises(ConfigError, match=r"s3://bucket/x: .*nobody"):
        open_store("s3://bucket/x")
