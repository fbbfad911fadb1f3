"""`graphmill record`, with real programs."""

import os
import signal
import stat
import subprocess
import sys
from textwrap import dedent

import numpy as np
import onnx
import pytest

from graphmill.engine.testing import parse_model

PRELUDE = """
import numpy as np, onnxruntime as ort
session = ort.InferenceSession("models/neg.onnx")
def one(number):
    return np.full(2, number, np.float32)
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    model = parse_model("g (float[N] file) => (float[N] y) { y = Neg(file) }")
    onnx.save(model, "models/neg.onnx")

    def run(program, *flags, env=None):
        (tmp_path / "serve.py").write_text(PRELUDE + dedent(program))
        command = [sys.executable, "-m", "graphmill", "record", "-o", "out", *flags, "--"]
        command += [sys.executable, "serve.py"]
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=60)

    return run


def kept(folder):
    return sorted(int(np.load(file)["file"][0]) for file in folder.glob("*.npz"))


def test_every_way_of_calling_is_kept_in_private_files(record, tmp_path):
    onnx.save(parse_model("g (string[N] s) => (string[N] t) { t = Identity(s) }"), "text.onnx")
    done = record("""
        session.run(None, {"file": one(1)})
        session.run(output_names=["y"], input_feed={"file": [2.0, 2.0]})
        session.run_with_ort_values(["y"], {"file": ort.OrtValue.ortvalue_from_numpy(one(3))})
        binding, buffer = session.io_binding(), one(0)
        binding.bind_output("y")
        binding.bind_cpu_input("file", one(4))
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_input("file", ort.OrtValue.ortvalue_from_numpy(one(5)))
        session.run_with_iobinding(iobinding=binding)
        binding.bind_output("y", "cpu", 0, np.float32, [2], buffer.ctypes.data)  # in place
        for number, element_type in (6, np.float32), (7, 1):
            binding.bind_input("file", "cpu", 0, element_type, [2], buffer.ctypes.data)
            buffer[:] = number
            session.run_with_iobinding(binding)
            assert buffer[0] == -number
        try:
            session.run(None, {"file": one(8).astype(np.float64)})
        except Exception as error:
            print(type(error).__name__)
        text = ort.InferenceSession(open("text.onnx", "rb").read())
        text.run(None, {"s": np.array(["Zoë"], object)})
    """)
    assert (done.returncode, done.stdout) == (0, "InvalidArgument\n"), done.stderr
    assert kept(tmp_path / "out/models/neg") == [1, 2, 3, 4, 5, 6, 7]
    assert [np.load(file)["s"].tolist() for file in tmp_path.glob("out/unnamed-*/*")] == [["Zoë"]]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("out/**/*")} == {
        0o600,
        0o700,
    }


def test_the_sample_is_bounded_and_fair_to_threads_and_processes(record, tmp_path):
    done = record(
        """
        import multiprocessing, threading
        def serve(first, count):
            for number in range(first, first + count):
                session.run(None, {"file": one(number)})
        if __name__ == "__main__":
            workers = [threading.Thread(target=serve, args=(n, 500)) for n in (0, 500)]
            for method, first in ("fork", 1000), ("fork", 2000), ("spawn", 3000):
                context = multiprocessing.get_context(method)
                workers.insert(0, context.Process(target=serve, args=(first, 1000)))
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
        """,
        "--keep=100",
    )
    numbers = np.array(kept(tmp_path / "out/models/neg"))
    assert done.returncode == 0 and len(numbers) == 100, done.stderr
    # These bounds are five standard deviations wide, as the keys must not be seeded.
    assert np.bincount(numbers // 1000, minlength=4).min() >= 4
    assert 25 <= (numbers % 1000 < 500).sum() <= 75


def test_the_disk_space_is_bounded(record, tmp_path):
    record("for n in range(50): session.run(None, {'file': one(n)})", "--max-size=2kB")
    assert 1000 < sum(file.stat().st_size for file in tmp_path.glob("out/**/*.npz")) <= 2000


def test_the_program_is_not_disturbed(record, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("own = True")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/models").touch()  # so that nothing can be written
    done = record(
        """
        import os, random, sitecustomize
        random.seed(1)
        answers = [session.run(None, {"file": one(n)})[0][0] for n in range(3)]
        assert answers == [0, -1, -2] and random.random() == random.Random(1).random()
        print(sitecustomize.own, flush=True)
        os.kill(os.getpid(), 15)
        """,
        env={**os.environ, "PYTHONPATH": "site"},
    )
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "True\n"), done.stderr
    assert done.stderr.count("no more calls of models/neg are kept") == 1
