"""A server may load a model at any moment of a publication."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from graphmill.engine.model.external import data_files
from graphmill.jobs.state import claim
from graphmill.jobs.stores import Folder
from tests.jobs.fleet import answers, wait_for

LOAD_TIME_S = 0.1


class Reader(threading.Thread):
    """Loads the model again and again: first the graph, then the data that it names."""

    def __init__(self, store):
        super().__init__(daemon=True)
        self.store, self.seen, self.done = store, [], threading.Event()

    def run(self):
        while not self.done.wait(0.02):
            started = time.monotonic()
            try:
                outcome = self.load()
            except Exception as error:
                outcome = error
            # On a busy machine a load may overrun the test's short load time, and prove nothing.
            if time.monotonic() - started < LOAD_TIME_S:
                self.seen.append(outcome)

    def load(self):
        with tempfile.TemporaryDirectory() as folder:
            graph = self.store.fetch("m.onnx", Path(folder))
            for name in data_files(graph) if not isinstance(self.store, Folder) else ():
                self.store.fetch(name, Path(folder))
            return answers(graph)


@pytest.mark.slow
def test_a_reader_never_sees_a_mixed_or_missing_version(anywhere, monkeypatch):
    monkeypatch.setattr(claim, "CLAIM_S", 0.1)
    site, versions, keys = anywhere, [], {"chain": "fold", "load_time": LOAD_TIME_S}

    def retrain():
        versions.append(answers(site.add("m", layers=3, data="m.onnx_data")))

    def is_half_published():
        with tempfile.TemporaryDirectory() as folder:
            return data_files(site.store.fetch("m.onnx", Path(folder))) != ["m.onnx_data"]

    def is_latest_seen():
        loaded = (one for one in reader.seen[-5:] if not isinstance(one, Exception))
        return any(np.allclose(one, versions[-1], atol=1e-5) for one in loaded)

    retrain()
    site.run(**keys)
    (reader := Reader(site.store)).start()
    for count in range(50 if isinstance(site.store, Folder) else 6):
        retrain()
        if count == 3:
            job = site.job(chain="fold", load_time="1h", executor="local")
            command = [sys.executable, "-m", "graphmill", "run", job]
            with subprocess.Popen(command, start_new_session=True) as victim:
                wait_for(lambda: victim.poll() is not None or is_half_published())
                os.killpg(victim.pid, signal.SIGKILL)
            assert is_half_published()
            retrain()
        assert site.run(**keys) == {"m": "done"}
        wait_for(is_latest_seen)
    reader.done.set()
    reader.join()

    assert not [outcome for outcome in reader.seen if isinstance(outcome, Exception)]
    found = [[np.allclose(one, v, atol=1e-5) for v in versions].index(True) for one in reader.seen]
    assert found == sorted(found) and len(set(found)) >= len(versions) - 2
    assert site.files() == {"m.onnx", "m.onnx_data"}
