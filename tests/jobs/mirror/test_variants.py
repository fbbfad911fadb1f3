import pytest

from graphmill.engine import ConfigError
from graphmill.jobs.stores import Folder, open_store
from tests.jobs.mirror.site import Site


def test_variants_share_their_work_and_fail_cache_and_roll_back_apart(anywhere, monkeypatch):
    site, web = anywhere, Site(anywhere.fleet, f"{anywhere.output}-web")
    fetched, fetch = [], Folder.fetch

    def count_and_fetch(store, name, scratch):
        fetched.append(store.locate(name))
        return fetch(store, name, scratch)

    monkeypatch.setattr(Folder, "fetch", count_and_fetch)
    variants = {"plain": {}, "other": {"suffix": "_b"}, "web": {"output": web.output}}
    for seed in (1, 2):
        source = site.add("voice", seed=seed, data="voice.onnx_data")
        site.write("voice.onnx.json", str(seed))
        site.write("labels.txt")
        assert site.run(variants=variants) == dict.fromkeys(
            ("voice", "voice_b", "web:voice"), "done"
        )
        assert (site.fleet.times_seen()["voice"], fetched.count(str(source))) == (seed, seed)
    assert web.files() == {"voice.onnx", "voice.onnx_data", "voice.onnx.json", "labels.txt"}
    assert site.files() == web.files() | {name.replace("voice", "voice_b") for name in web.files()}
    assert [model.variant for model in site.last.models] == ["plain", "other", "web"]

    site.cli("rollback", "web:*")
    assert (site.seed("voice"), site.seed("voice_b"), web.seed("voice")) == (2, 2, 1)
    assert (site.text("voice_b.onnx.json"), web.text("voice.onnx.json")) == ("2", "1")
    site.cli("unpin", "voice.onnx")

    overrides = [{"match": "voice.onnx", "variants": "other", "math": "finite"}]
    outcomes = site.run(variants=variants, overrides=overrides)
    assert outcomes == {"voice": "cached", "voice_b": "done", "web:voice": "done"}
    assert web.seed("voice") == 2

    del variants["web"]
    site.run(variants=variants, prune=True)
    assert not open_store(web.output).list()


def test_one_variants_crash_leaves_the_others(local):
    local.add("m", fault="segfault")
    variants = {"a": {"suffix": "_a"}, "b": {"chain": "fold"}, "c": {"suffix": "_c"}}
    outcomes = local.run(variants=variants, limits={"attempts": 2})
    assert outcomes == {"m": "done", "m_a": "crash", "m_c": "crash"}
    assert [model.attempts for model in local.last.models] == [1, 2, 2]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"variants": {"a": {}, "b": {}}}, "their own `suffix`"),
        ({"variants": {"a": {"sufix": "_a"}}}, "did you mean 'suffix'"),
        ({"variants": {"a": {"chain": "flod"}}}, r"variants\.a\.chain"),
        ({"variants": {"a": {"output": "source"}}}, "is the source itself"),
        (
            {"variants": {"web": {}}, "overrides": [{"match": "*", "variants": "wbe"}]},
            "unknown variant",
        ),
    ],
)
def test_wrong_variants_are_refused(local, keys, message):
    local.add("m")
    with pytest.raises(ConfigError, match=message):
        local.run(**keys)
