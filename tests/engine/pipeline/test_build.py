import errno
from types import SimpleNamespace

import numpy as np
import pytest

from graphmill.engine import Settings, load_plugins
from graphmill.engine.pipeline import build, derive
from graphmill.engine.pipeline.derive import _prompt
from graphmill.engine.pipeline.parts import ENCODER, PARTS, find_pipelines
from graphmill.engine.pipeline.route import HISTORY
from tests.engine.pipeline.models import NOISE, write_pipeline


@pytest.fixture
def optimize(tmp_path):
    plugin = SimpleNamespace()
    exec(NOISE, vars(plugin))

    def run(parts, **noise):
        verify = {"enabled": False, "inputs": [str(tmp_path / "samples.txt")]}
        settings = Settings(chain=["noise"], options={"noise": noise}, verify=verify)
        files = {
            part: build.Part(tmp_path / f"{part}.onnx", tmp_path / f"out/{part}.onnx", settings)
            for part in parts
        }
        return build.optimize_pipeline(files, load_plugins({"noise": plugin}))

    return run


def test_files_are_grouped_by_folder_and_ending():
    paths = [f"a/{part}{end}.onnx" for part in PARTS for end in ("", "_fp16")]
    paths += ["b/encoder_model.onnx", "b/decoder_with_past_model.onnx", "decoder_model.onnx"]
    assert find_pipelines(paths) == [
        {part: f"a/{part}{end}.onnx" for part in PARTS} for end in ("", "_fp16")
    ]


@pytest.mark.parametrize(
    ("parts", "routes"),
    [(PARTS, [2, 3]), ((ENCODER, "decoder_model"), [2])],
    ids=["all", "no cache"],
)
def test_each_file_gets_samples_and_each_route_one_verdict(optimize, tmp_path, parts, routes):
    write_pipeline(tmp_path, parts)
    results = optimize(parts).values()
    assert {result.published for result in results} == {"lossy"}
    held_out = {tuple(result.passes[-1].details["held_out"]) for result in results}
    assert [len(digests) for digests in held_out] == [24]  # the same requests for every file
    (whole,) = {result.pipeline.id: result.pipeline for result in results}.values()
    assert [len(route.files) for route in whole.routes] == routes
    for route in whole.routes:
        assert route.accuracy.passed and route.accuracy.evidence["samples"] == 24
        sizes = [(tmp_path / "out" / file).stat().st_size for file in route.files]
        assert route.bytes_after == sum(sizes)


def test_an_encoder_that_is_good_alone_is_held_to_the_answers(optimize, tmp_path):
    write_pipeline(tmp_path, PARTS[:2], gain=8)
    encoder = optimize(PARTS[:2], encoder=18)[ENCODER]
    heard = [(gate.gate, gate.passed) for gate in encoder.gates]
    assert heard[:2] == [("accuracy", True), ("pipeline", False)] and heard[-1] == (
        "pipeline",
        True,
    )
    assert encoder.pipeline.routes[0].accuracy.evidence["loss"] <= 0.01


def test_a_whole_that_is_over_the_budget_fails_every_file(optimize, tmp_path, monkeypatch):
    write_pipeline(tmp_path, PARTS[:2], gain=8)
    monkeypatch.setitem(build._SHARES, ENCODER, 100)
    for result in optimize(PARTS[:2], encoder=18).values():
        assert (result.status, result.cause) == ("failed", "verification")


def test_files_that_cannot_be_run_together_say_why(optimize, tmp_path):
    write_pipeline(tmp_path, PARTS[:2])
    (tmp_path / "generation_config.json").unlink()
    encoder, decoder = optimize(PARTS[:2]).values()
    assert not encoder.pipeline and "not judged together" in encoder.verification_reason
    assert "no generation_config.json" in decoder.needs_samples


WHISPER = {"lang_to_id": {"<|de|>": 5, "<|en|>": 6}, "task_to_id": {"transcribe": 7}}


@pytest.mark.parametrize(
    ("config", "prompt"),
    [
        ({}, [1]),
        ({"forced_bos_token_id": 0}, [1, 0]),
        ({"forced_decoder_ids": [[1, 8]], "no_timestamps_token_id": 8}, [1, 8]),
        ({**WHISPER, "forced_decoder_ids": [[1, None]], "no_timestamps_token_id": 8}, [1, 6, 7, 8]),
        ({**WHISPER, "language": "de"}, [1, 5, 7]),
    ],
)
def test_an_answer_begins_as_the_configuration_says(config, prompt):
    def route(feeds):
        return {"logits": np.arange(10.0).reshape(1, 1, 10)}

    found = _prompt({"decoder_start_token_id": 1, **config}, route, {HISTORY: np.zeros((1, 0))})
    assert found.tolist() == [prompt]


def test_large_samples_are_derived_only_as_far_as_the_gates_need(optimize, tmp_path, monkeypatch):
    write_pipeline(tmp_path, PARTS[:2])
    monkeypatch.setattr(derive, "_MOST_BYTES", 1)
    (route,) = optimize(PARTS[:2])[ENCODER].pipeline.routes
    assert route.accuracy.passed and route.accuracy.evidence["samples"] == 12


def test_a_full_disk_fails_every_file_with_its_cause(optimize, tmp_path, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_pipeline(tmp_path, PARTS[:2])
    monkeypatch.setattr(np, "savez", fill)
    for result in optimize(PARTS[:2]).values():
        assert result.status == "failed" and "No space left" in result.error
