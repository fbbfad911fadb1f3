import random
import subprocess
import sys

import pytest

from tests.engine.model import wire_fuzzer


def test_damaged_files_read_as_protobuf_reads_them_or_are_refused(tmp_path):
    rng, seeds = random.Random(0), list(wire_fuzzer.seeds())
    for _ in range(600):
        data = bytearray(rng.choice(seeds))
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 3, len(data)])] = rng.randbytes(
            rng.choice([0, 1, 1])
        )
        wire_fuzzer.check_reader(bytes(data))
        wire_fuzzer.check_loader(bytes(data), tmp_path)


@pytest.mark.slow
def test_coverage_guided_fuzzing_finds_no_difference(request):
    pytest.importorskip("atheris")
    command = [sys.executable, "-m", wire_fuzzer.__name__, "-runs=8000", "-seed=1"]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
