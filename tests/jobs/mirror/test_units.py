"""A model, its data and its companions are one unit."""

import numpy as np
import pytest

from graphmill.jobs import Observer, load_job, run
from graphmill.jobs.planning.parts import group_parts
from graphmill.jobs.stores import Folder


def test_companions_stay_back_with_a_model_that_fails(anywhere):
    site = anywhere
    site.add("m/1/model", seed=1)
    site.write("m/config.pbtxt", "one")
    site.run()
    before = site.contents()
    site.write("m/1/model.onnx", "truncated")
    site.write("m/config.pbtxt", "two")
    site.write("m/1/tokenizer.json", "two")
    for policy in ("keep", "keep", "copy"):
        assert site.run(on_failure=policy) == {"m/1/model": "bad_model"}
        assert site.contents() == before
    site.add("m/1/model", seed=2)
    assert site.run() == {"m/1/model": "done"}
    assert (site.seed("m/1/model"), site.text("m/config.pbtxt")) == (2, "two")
    assert site.text("m/1/tokenizer.json") == "two"


def test_a_source_that_onnxruntime_refuses_is_not_copied(local):
    path = local.add("m", seed=1)
    local.run()
    broken = local.add("m", seed=2, fault="segfault").read_bytes().replace(b"Tanh", b"Tonh")
    path.write_bytes(broken)
    assert local.run(on_failure="copy", limits={"attempts": 1}) == {"m": "crash"}
    assert local.seed("m") == 1 and "not copied" in local.last.models[0].error


def test_models_that_share_a_changed_companion_wait_for_each_other(anywhere):
    site, names = anywhere, ("onnx/encoder", "onnx/decoder")
    for name in names:
        site.add(name, seed=1, data=f"{name[5:]}.onnx_data")
    site.write("tokenizer.json", "one")
    site.run()
    before = site.contents()
    site.add("onnx/encoder", seed=2, data="encoder.onnx_data")
    site.write("onnx/decoder.onnx", "truncated")
    site.write("tokenizer.json", "two")
    for _ in range(2):
        assert site.run() == {"onnx/encoder": "held_back", "onnx/decoder": "bad_model"}
        assert site.contents() == before
    (waiting,) = site.cli("status", "encoder.onnx", "--json")
    assert (waiting["status"], waiting["cause"], waiting["output"]) == ("failed", "held_back", None)
    site.add("onnx/decoder", seed=2, data="decoder.onnx_data")
    assert site.run("decoder.onnx") == {"onnx/encoder": "cached", "onnx/decoder": "done"}
    assert ([*map(site.seed, names)], site.text("tokenizer.json")) == ([2, 2], "two")
    assert site.fleet.times_seen()["onnx-encoder"] == 2
    assert site.files() == before.keys()

    site.cli("rollback", "encoder.onnx")
    assert site.contents() == before


def test_a_configuration_waits_for_the_newest_version(local):
    local.add("m/1/model")
    local.write("m/config.pbtxt", "for 1")
    local.run()
    local.write("m/2/model.onnx", "truncated")
    local.write("m/config.pbtxt", "for 2")
    local.run()
    assert local.text("m/config.pbtxt") == "for 1"
    local.add("m/2/model")
    assert local.run() == {"m/1/model": "cached", "m/2/model": "done"}
    assert local.text("m/config.pbtxt") == "for 2"


def test_companions_arrive_with_their_model_and_need_no_worker_alone(local, local_executor):
    class Looker(Observer):
        def finished(self, result):
            found.append(result.name.replace("1/model.onnx", "config.pbtxt") in local.files())

    found = []
    for name in "ab":
        local.add(f"{name}/1/model")
        local.write(f"{name}/config.pbtxt")
    run(load_job(local.job()), observers=[Looker()])
    local.write("a/config.pbtxt", "changed")
    local.run()
    assert (found, local.text("a/config.pbtxt"), local_executor.starts) == (
        [True] * 2,
        "changed",
        1,
    )


def test_a_model_that_is_replaced_during_a_run_waits_for_its_new_companions(local):
    class Deployer(Observer):
        def planned(self, models, to_do):
            local.add("m", seed=2)
            local.write("labels.txt", "two")

    local.add("m", seed=1)
    local.write("labels.txt", "one")
    local.run()
    (model,) = run(load_job(local.job()), force=True, observers=[Deployer()]).models
    assert (model.cause, local.seed("m"), local.text("labels.txt")) == ("source_changed", 1, "one")
    assert (local.run(), local.text("labels.txt")) == ({"m": "done"}, "two")


@pytest.mark.parametrize("names", [["m"], ["encoder", "decoder"]])
@pytest.mark.parametrize("fills", ["before the first file", "among the files"])
def test_a_full_disk_leaves_the_old_unit(local, monkeypatch, names, fills):
    def deploy(seed):
        for name in names:
            local.add(name, seed=seed, fault="emit" * (seed == 1), data=f"{name}.onnx_data")
        local.write("labels.txt", f"labels {seed}")

    def no_room_for_new_labels(store, name, file, **options):
        is_new = store.root == local.fleet.output and file.read_bytes() == b"labels 2"
        if is_new and (name == "labels.txt" or fills == "before the first file"):
            raise OSError(28, "No space left on device")
        put(store, name, file, **options)

    deploy(1)
    local.run(history=0)
    before, put = local.contents(), Folder.put
    monkeypatch.setattr(Folder, "put", no_room_for_new_labels)
    deploy(2)
    assert local.run(history=0) == dict.fromkeys(names, "disk_full")
    assert local.contents() == before


@pytest.mark.parametrize("name", ["t5/{}_model", "asr/tiny-{}.int8", "sd/vae_{}/model"])
def test_parts_go_out_and_back_together(local, name):
    encoder, decoder = name.format("encoder"), name.format("decoder")
    for part in (encoder, decoder):
        local.add(part, seed=1)
    local.run()
    local.add(encoder, seed=2)
    local.run()
    local.add(encoder, seed=3)
    local.write(f"{decoder}.onnx", "truncated")
    assert local.run() == {encoder: "held_back", decoder: "bad_model"}
    local.add(decoder, seed=3)
    local.run(f"{decoder}.onnx")
    assert (local.seed(encoder), local.seed(decoder)) == (3, 3)
    for seeds in ((2, 1), (1, 1)):
        local.cli("rollback", f"{decoder}.onnx")
        assert (local.seed(encoder), local.seed(decoder)) == seeds


def test_only_models_with_a_role_are_parts():
    pairs = [[f"{size}-decoder.onnx", f"{size}-encoder.onnx"] for size in ("base", "tiny")]
    others = ["autoencoder.onnx", "ranker.onnx", "a/encoder.onnx", "b/decoder.onnx"]
    others += ["query_encoder/1/model.onnx", "image_tagger_decoder/1/model.onnx"]
    assert group_parts([*pairs[0], *pairs[1], *others]) == pairs


@pytest.mark.parametrize(
    "names",
    [
        "sd/text_encoder/model sd/text_encoder_2/model sd/unet/model sd/vae_decoder/model",
        "WhisperDecoder WhisperEncoder",
        "t5_decoder/2/model t5_encoder/2/model",
    ],
)
def test_parts_are_known_in_common_layouts(names):
    parts = [f"{name}.onnx" for name in names.split()]
    assert group_parts([*parts, "t5_encoder/1/model.onnx"]) == [parts]


@pytest.mark.parametrize(("folder", "keys"), [("traffic", {}), ("m", {"samples": "source"})])
def test_samples_under_another_name_are_not_companions(local, folder, keys):
    local.add("m")
    (local.source / folder).mkdir()
    np.savez(local.source / folder / "request.npz", x=np.zeros((1, 32), np.float32))
    if not keys:
        (local.source / "samples").symlink_to(folder)
    local.run(sources={"path": "source", "companions": "*"}, **keys)
    assert local.files() == {"m.onnx"}


@pytest.mark.parametrize("data", ["weights.bin", "b.onnx_data"])
def test_results_do_not_share_the_data_that_their_sources_share(anywhere, data):
    site = anywhere
    for seed in (1, 2):
        for name in "ab":
            site.add(name, seed=seed, data=data)
        assert site.run(sources={"path": "source", "companions": "*"}) == {"a": "done", "b": "done"}
        assert (site.seed("a"), site.seed("b")) == (seed, seed)
        assert len(site.files()) == 4 and data in site.files()


NEEDED = [
    *("LICENSE", "hub/config.json", "hub/tokenizer.json", "hub/vocab.txt", "hub/spiece.model"),
    *("hub/onnx/model.onnx.json", "ranker/config.pbtxt", "ranker/names.dat", "ranker/warmup/x"),
    *("ranker/1/model.py", "steps/config.pbtxt", "steps/1/model.py", "steps/1/table.bin"),
]
NOT_NEEDED = [
    *("key.pem", "notes.txt", "app/config.json", "hub/model.safetensors", "hub/credentials.json"),
    *("ranker/train.csv", "ranker/warmup/unused", "steps/1/service-account.json"),
]
NEVER = [".env", "venv/pyvenv.cfg", "venv/lib/test.onnx", "hub/samples/x.txt"]
CONFIG = """output { label_filename: "names.dat" }  # "train.csv"
model_warmup [{ inputs { key: "x" value: { data_type: TYPE_FP32 dims: 1 input_data_file: "x" }}}]"""


def test_only_what_a_server_needs_is_copied(local):
    models = {"hub/onnx/model.onnx", "ranker/1/model.onnx"}
    for name in models:
        local.add(name.removesuffix(".onnx"))
    for name in (*NEEDED, *NOT_NEEDED, *NEVER):
        local.write(name, CONFIG if name == "ranker/config.pbtxt" else "text")
    np.savez(local.source / "hub/onnx/model.npz", x=np.zeros((1, 32)))
    job = local.source / "job.yaml"

    job.write_text("{sources: ., output: ../output, chain: fold}")
    listed = local.cli("run", "--dry-run", target=job)
    assert all(f"ignore   {local.source / name}:" in listed for name in NOT_NEEDED)
    assert f"not copied: {len(NOT_NEEDED)} other files" in local.cli("run", target=job)
    assert local.files() == {*models, *NEEDED}

    job.write_text("{sources: {path: ., companions: '*'}, output: ../output, chain: fold}")
    local.cli("run", target=job)
    assert local.files() == {*models, *NEEDED, *NOT_NEEDED}


def test_a_unit_stays_whole_after_the_state_is_lost(local):
    local.add("encoder", seed=1)
    local.add("decoder", seed=1)
    local.write("tokenizer.json", "one")
    local.run()
    before = local.contents()
    local.lose_state()
    local.add("encoder", seed=2)
    local.write("decoder.onnx", "truncated")
    local.write("tokenizer.json", "two")
    assert local.run() == {"encoder": "held_back", "decoder": "bad_model"}
    assert local.contents() == before
    local.write("tokenizer.json", "one")
    assert local.run() == {"encoder": "held_back", "decoder": "bad_model"}
    assert local.contents() == before
