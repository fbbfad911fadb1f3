import os

import numpy as np
import pytest

from graphmill.engine import ConfigError, Settings, Target, load_plugins
from graphmill.engine.runtime.faults import RunError
from graphmill.engine.runtime.profile import NodeTime, Profile, comparable_seconds
from graphmill.engine.testing import parse_model, scripted_target

PRODUCT = parse_model("""g (float[N, 256] x, bool c) => (float[N, N] y) {
    t = Transpose(x)
    y = If(c) <
        then_branch = a () => (float[N, N] p) { s = Sin(t)  p = MatMul(x, s) },
        else_branch = b () => (float[N, N] q) { u = Cos(t)  q = MatMul(x, u) }>
}""").SerializeToString()
FEEDS = {"x": np.ones((200, 256), np.float32), "c": np.array(True)}


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("onnxruntime", (1, 20)),
        ("onnxruntime==1.22.1", (1, 22)),
        (" onnxruntime == 1.9 ", (1, 9)),
        ("onnxruntime==1.22.0-dev.20250409", (1, 21)),
        ("onnxruntime==2.0.*", (2, 0)),
    ],
)
def test_a_version_limits_the_forms(text, version):
    target = Target.of(Settings(target=text))
    assert (target.name, target.version) == ("onnxruntime", version)
    assert target.allows("com.microsoft", since="1.22") == (version >= (1, 22))


def test_the_standard_target_allows_no_other_domain():
    assert Target().allows("") and not Target().allows("com.microsoft")


@pytest.mark.parametrize("text", ["", "onnxruntime>=1.20", "onnxruntime==1", "onnxruntime==new"])
def test_a_malformed_target_is_refused(text):
    with pytest.raises(ValueError, match=r"onnxruntime==1\.20"):
        Settings(target=text)


def test_an_unknown_target_is_refused():
    with pytest.raises(ConfigError, match="onnxruntime"):
        Target.of(Settings(target="onnxruntim"), load_plugins())


def test_fingerprints_tell_names_and_versions_apart():
    names = ["standard", "onnxruntime", "onnxruntime==1.25", "onnxruntime==1.25.1"]
    assert len({Target.of(Settings(target=name)).fingerprint for name in names}) == 3


def test_a_plugins_target_runs_models_by_its_own_clock():
    registry = load_plugins({"clock": scripted_target(lambda _, feeds: len(feeds["x"]) / 400)})
    target = Target.of(Settings(target="scripted"), registry)
    run = target.load(PRODUCT)
    assert run(FEEDS)["y"].shape == (200, 200)
    assert target.time_rounds([lambda: run(FEEDS)]) == [[0.5] * 8]


def test_a_profile_has_the_nodes_that_ran_and_counts_a_branch_once():
    [profile] = Target().profile(PRODUCT, [FEEDS])
    assert set(profile.by_operator) == {"Transpose", "Sin", "MatMul"}
    assert profile.matrix_share == pytest.approx(profile.by_operator["MatMul"] / profile.seconds)


def test_each_call_of_one_session_has_its_own_profile():
    text = """g (float[N] x, bool flag) => (float[N] y) { y = If(flag) <
        then_branch = a () => (float[N] u) { u = Sin(x) },
        else_branch = b () => (float[N] v) { v = Cos(x) }> }"""
    calls = [{"x": np.ones(4, "f"), "flag": np.array(flag)} for flag in (True, False)]
    profiles = Target().profile(parse_model(text).SerializeToString(), calls)
    assert [set(profile.by_operator) for profile in profiles] == [{"Sin"}, {"Cos"}]


@pytest.mark.parametrize("pace", [0.7, 1, 1.4])
def test_two_profiles_are_compared_as_if_the_machine_had_kept_its_speed(pace):
    def profile(pace, **seconds):
        return Profile(tuple(NodeTime(name, name, s * pace) for name, s in seconds.items()))

    before = profile(1, MatMul=80, Add=10, Gelu=8, Transpose=2)
    found = comparable_seconds(before, profile(pace, MatMul=83, Add=10, Gelu=8, Reshape=1))
    assert found == pytest.approx((100, 99), rel=1e-4)
    assert comparable_seconds(before, profile(pace, Conv=70, Add=10, Gelu=8, Transpose=2)) is None


def test_a_crash_while_a_model_is_profiled_is_only_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "graphmill.engine.runtime.profile.open_session", lambda *_, **__: os.abort()
    )
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(RunError, match="onnxruntime crashes"):
        Target().profile(b"", [{}])
    assert not list(tmp_path.iterdir())
