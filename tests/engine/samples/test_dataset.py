from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphmill.engine import Misfit, Settings, Verification, hookimpl, load_plugins, real_samples
from graphmill.engine.build import optimize_file
from graphmill.engine.samples import workloads
from graphmill.engine.testing import parse_model

SOURCE = "g (float[N, 4] x) => (float[N, 4] y) <float[4] c = {1, 2, 3, 4}> { y = Add(x, c) }"


def dataset(folder, text=SOURCE, **settings):
    settings = Settings(verify=Verification(inputs=(str(folder),)), **settings)
    return real_samples(ir.from_proto(parse_model(text)), settings)


def test_no_sample_is_in_two_parts_even_if_it_was_saved_twice(tmp_path):
    for number in range(80):
        np.savez(tmp_path / f"{number}.npz", x=np.full((1, 4), number % 40))
    found = dataset(tmp_path)
    parts = (found.calibration, found.tuning, found.held_out)
    assert sorted(sample["x"][0, 0] for part in parts for sample in part) == [*range(40)]
    assert (len(found.held_out), found.shortage) == (15, None)


def test_the_rows_of_a_batch_count_as_samples_but_those_of_a_sequence_do_not(tmp_path):
    np.savez(tmp_path / "all.npz", x=np.arange(256).reshape(64, 4), label=np.arange(64))
    found = dataset(tmp_path)
    assert (len(found.held_out), found.typical["x"].shape) == (24, (64, 4))
    assert (arrays := found.held_out.arrays(3))["x"][0, 0] == 4 * arrays["label"][0]
    assert "has 1;" in dataset(tmp_path, SOURCE.replace("N", "sequence")).shortage


def test_samples_are_matched_to_the_model_before_they_are_thinned(tmp_path):
    for number in range(520):
        np.savez(tmp_path / f"{number:04}-a.npz", other=np.zeros(1))
        np.savez(tmp_path / f"{number:04}-b.npz", x=np.full((1, 4), number))
    assert dataset(tmp_path).count == 520


def test_another_model_s_files_do_not_stop_rows_from_counting(tmp_path):
    for number in range(64):
        np.savez(tmp_path / f"other{number}.npz", other=np.zeros(1))
    np.savez(tmp_path / "ours.npz", x=np.arange(256).reshape(64, 4))
    assert dataset(tmp_path).count == 64


def test_samples_in_subfolders_count_and_those_that_the_source_rejects_are_passed_over(tmp_path):
    text = """g (int64[1] i, float[1] x) => (float[1] y) <float[2] c = {1, 2}> {
        t = Gather(c, i)  y = Add(t, x) }"""
    for number in range(64):
        (day := tmp_path / f"day{number % 3}").mkdir(exist_ok=True)
        np.savez(day / f"{number}.npz", i=[9 if number < 5 else 0], x=[number])
    found = dataset(tmp_path, text)
    kept = [s["x"][0] for part in (found.calibration, found.tuning, found.held_out) for s in part]
    assert (sorted(kept), found.rejected, found.shortage) == ([*range(5, 64)], 5, None)
    assert found.typical["i"] == 0


def test_the_workloads_follow_the_mix_of_sizes_or_the_server_s_batch(tmp_path):
    for number, rows in enumerate([1] * 60 + [8] * 35 + [40] * 6):
        np.savez(tmp_path / f"{number}.npz", x=np.full((rows, 4), number))

    def mix(**settings):
        loads = dataset(tmp_path, **settings).workloads
        return {load.size: (len(load.feeds["x"]), round(101 * load.weight)) for load in loads}

    assert mix() == {"typical": (8, 35), "small": (1, 60), "large": (40, 6)}
    assert mix(batch=32) == {"typical": (32, 101), "small": (1, 0)}


@pytest.mark.parametrize("cut", [(), ("t",)])
def test_a_build_reads_each_file_once_through_a_plugin_s_reader(tmp_path, cut):
    reads, counts = [], []

    def read_numbers(file):
        reads.append(file.path.name)
        if file.path.stem == "other":
            raise Misfit("it is another model's")
        for line in file.path.read_text().split():
            yield {file.inputs[0].name: np.full((1, 4), float(line))}

    def count(ctx):
        counts.append((ctx.samples.count, real_samples(ctx.model, ctx.settings).count))

    plugin = SimpleNamespace(
        register_sample_readers=hookimpl(lambda: {".numbers": read_numbers}),
        register_passes=hookimpl(lambda registry: registry.transform("n", count, phase="lossy")),
    )
    text = "g (float[N, 4] x) => (float[N, 4] y) { t = Neg(x)  y = Exp(t) }"
    onnx.save(parse_model(text), tmp_path / "in.onnx")
    for name in ("ours", "other"):
        (tmp_path / f"{name}.numbers").write_text(" ".join(map(str, range(40))))
    settings = Settings(chain=("fold", "n"), cut_inputs=cut, verify={"inputs": [str(tmp_path)]})
    registry = load_plugins({"numbers": plugin})
    result = optimize_file(tmp_path / "in.onnx", tmp_path / "out.onnx", settings, registry)
    assert (result.error, counts) == (None, [(40, 40)])
    assert sorted(reads) == ["other.numbers", "ours.numbers"]


@pytest.mark.parametrize(
    ("weights_s", "row_s", "large"),
    [
        (1e-5, 1e-6, 64),
        (0, 1e-3, 64),
        (0.01, 0.01, 16),
        (0.2, 0.02, 16),
        (0, 0.05, None),
        (2, 0, None),
    ],
)
def test_a_batch_is_added_that_is_large_enough_to_wait_for_arithmetic(
    monkeypatch, weights_s, row_s, large
):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(workloads, "time", SimpleNamespace(process_time=lambda: clock.now))

    def run(feeds):
        clock.now += weights_s + row_s * len(feeds["x"])

    added = workloads.other_batches({"x": np.zeros((1, 4))}, run, {"x": 0})
    assert [len(load.feeds["x"]) for load in added] == ([large] if large else [])
