"""Where the clients find their endpoints and credentials. Every address here is on loopback."""

import json
import os
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from graphmill.engine.errors import ConfigError
from graphmill.jobs.stores.google import GoogleBucket
from graphmill.jobs.stores.s3 import S3Bucket
from tests.jobs.stores.servers import S3_KEYS, serving


@pytest.fixture
def server():
    """Exchanges the token `ours` as Google's token service does, and answers any read."""
    signatures = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            if form["subject_token"] == ["ours"] and form["scope"]:
                self.answer(200, {"access_token": "exchanged", "expires_in": 3600})
            else:
                self.answer(400, {"error": "invalid_grant"})

        def do_GET(self):
            signatures.append(self.headers["Authorization"])
            self.answer(200, "content")

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content := json.dumps(body).encode())))
            self.send_header("ETag", '"1"')
            self.send_header("Last-Modified", self.date_time_string())
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        yield url, signatures


@pytest.mark.parametrize(
    "profile",
    [
        "[default]\nregion = eu-west-3\nendpoint_url = {url}",
        "[default]\nregion = eu-west-3\nservices = a\n[services a]\ns3 =\n  endpoint_url = {url}",
    ],
    ids=["endpoint_url", "services"],
)
@pytest.mark.parametrize("environment", [S3_KEYS, {"AWS_SKIP_SIGNATURE": "true"}])
def test_keys_in_the_environment_go_to_the_profiles_endpoint(
    server, monkeypatch, profile, environment
):
    url, signatures = server
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(profile.format(url=url))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    store = S3Bucket("s3://bucket/x")
    assert store._store.config["endpoint"] == url  # so that no request can leave this machine
    assert store.read("a") == b'"content"'
    assert ("/eu-west-3/s3/" in str(signatures[0])) == (environment is S3_KEYS)


@pytest.mark.parametrize(
    "endpoint", [None, "https://bucket.vpce-1.s3.eu-west-3.vpce.amazonaws.com"]
)
def test_the_environment_overrides_the_profile_one_setting_at_a_time(monkeypatch, endpoint):
    line = f"endpoint_url = {endpoint}" if endpoint else ""
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(f"[default]\nregion = eu-west-3\n{line}")
    for name, value in {**S3_KEYS, "AWS_REGION": "eu-north-1"}.items():
        monkeypatch.setenv(name, value)
    config = S3Bucket("s3://bucket/x")._store.config  # opening one sends nothing
    assert (config.get("endpoint"), config["region"]) == (endpoint, "eu-north-1")


@pytest.fixture
def federated(server, tmp_path, monkeypatch):
    """Credentials as `gcloud iam workload-identity-pools create-cred-config` lays them out."""
    url, _ = server
    credentials = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{url}/v1/token",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "google.json").write_text(json.dumps(credentials))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
    monkeypatch.setenv("GOOGLE_BASE_URL", url)
    return tmp_path / "token"


def test_a_federated_google_identity_is_exchanged_for_a_token(server, federated):
    url, signatures = server
    store = GoogleBucket("gs://bucket/x")
    assert store._store.config["base_url"] == url  # so that no request can leave this machine
    federated.write_text("theirs")
    with pytest.raises(OSError, match=r"google\.json: .*invalid_grant"):
        store.read("a")
    federated.write_text("ours")
    assert (store.read("a"), signatures) == (b'"content"', ["Bearer exchanged"])


@pytest.mark.parametrize("content", ["", "[]", '{"type": "external_account"}', '{"type": "x"}'])
def test_damaged_google_credentials_are_named(federated, content):
    federated.with_name("google.json").write_text(content)
    with pytest.raises(ConfigError, match=r"gs://bucket/x: .*google\.json: "):
        GoogleBucket("gs://bucket/x")
